"""PyTorch programs of the kinds that people capture as CUDA graphs, with random weights.

Each function builds its program on the default device and returns one step of it. A function that is passed through
`WRAP` is compiled if that is `torch.compile`.
"""

from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

Step = Callable[[], object]
PROGRAMS: dict[str, Callable[[], Step]] = {}
# Each gives one input of the programs built so far new contents.
REFILLS: list[Callable[[], object]] = []
WRAP: list[Callable[[Any], Any]] = [lambda model: model]


def noise(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    values = torch.randn(shape, dtype=dtype)
    REFILLS.append(values.normal_)
    return values


def indices(end: int, *shape: int) -> Tensor:
    values = torch.randint(0, end, shape)
    REFILLS.append(lambda: values.random_(0, end))
    return values


def program(build: Callable[[], Step]) -> Callable[[], Step]:
    PROGRAMS[build.__name__] = build
    return build


def descend(optimizer: torch.optim.Optimizer, objective: Callable[[], Tensor]) -> Step:
    """One mixed-precision training step."""
    mixed = torch.autocast("cuda", dtype=torch.bfloat16, cache_enabled=False)(objective)

    def step() -> None:
        optimizer.zero_grad()
        mixed().backward()
        optimizer.step()

    return step


def perceptron(widths: list[int], activation: type[nn.Module]) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def image_model(name: str) -> nn.Module:
    from torchvision.models import get_model

    return get_model(name)


def train_classifier(name: str) -> Step:
    model, images, labels = image_model(name), noise(8, 3, 224, 224), indices(1000, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    return descend(optimizer, lambda: cross_entropy(model(images), labels))


@program
def kv_block_copy() -> Step:
    """Forks a sequence in a paged KV cache: four 32 KiB blocks of the keys and the values of 32 layers."""
    layers = [noise(2, 64, 16, 8, 128, dtype=torch.float16) for _ in range(32)]
    moves = [(layer[side, page + 32], layer[side, page]) for layer in layers for side in (0, 1) for page in range(4)]
    return lambda: [to.copy_(source) for to, source in moves]


@program
def resnet50_snapshot() -> Step:
    """Copies one ResNet-50's weights and statistics into another."""
    trained, kept = image_model("resnet50"), image_model("resnet50")
    return lambda: kept.load_state_dict(trained.state_dict())


@program
def rollout() -> Step:
    """Runs a policy for 32 steps in 1,024 linear environments, and records the trajectory."""
    steps, agents, observed, controls = 32, 1024, 48, 12
    policy = perceptron([observed, 128, controls], nn.Tanh)
    start, dynamics = noise(agents, observed), torch.randn(controls, observed)
    trajectory = [torch.zeros(steps, agents, *shape) for shape in ([observed], [controls], [])]

    @torch.no_grad()
    def step() -> None:
        state = start
        for now in range(steps):
            action = policy(state)
            following = state.addmm(action, dynamics, alpha=0.01)
            for record, value in zip(trajectory, (state, action, following.square().sum(dim=1))):
                record[now] = value
            state = following

    return step


@program
def dqn_update() -> Step:
    """Trains a small Q-network, and then copies it into its target network."""
    online, target = (perceptron([64, 256, 256, 8], nn.ReLU) for _ in range(2))
    target.requires_grad_(False)
    states = noise(256, 64)
    optimizer = torch.optim.Adam(online.parameters(), capturable=True)
    learn = descend(optimizer, lambda: (online(states) - target(states)).square().mean())
    return lambda: (learn(), target.load_state_dict(online.state_dict()))


@program
def transformer_train() -> Step:
    """Trains a six-layer encoder on eight sequences of 128 tokens."""
    layer = nn.TransformerEncoderLayer(d_model=256, nhead=4, dim_feedforward=1024, batch_first=True)
    encoder, tokens = nn.TransformerEncoder(layer, num_layers=6), noise(8, 128, 256)
    optimizer = torch.optim.AdamW(encoder.parameters(), capturable=True)
    encode = WRAP[-1](encoder)
    return descend(optimizer, lambda: encode(tokens).square().mean())


@program
def lstm_train() -> Step:
    """Trains a two-layer LSTM on 16 sequences of 32 steps."""
    lstm, sequences = nn.LSTM(input_size=128, hidden_size=256, num_layers=2), noise(32, 16, 128)
    optimizer = torch.optim.Adam(lstm.parameters(), capturable=True)
    return descend(optimizer, lambda: lstm(sequences)[0].square().mean())


@program
def gcn_train() -> Step:
    """Trains a graph convolutional network on a random graph of Cora's size."""
    from torch_geometric.nn.models import GCN

    vertices, features, classes = 2708, 1433, 7
    model = GCN(in_channels=features, hidden_channels=64, num_layers=3, out_channels=classes, cached=True)
    inputs, edges = noise(vertices, features), torch.randint(0, vertices, [2, 10556])
    labels = torch.randint(0, classes, [vertices])
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    return descend(optimizer, lambda: cross_entropy(model(inputs, edges), labels))


@program
def resnet50_train() -> Step:
    """Trains ResNet-50 on eight images."""
    return train_classifier("resnet50")


@program
def mobilenet_train() -> Step:
    """Trains MobileNetV3-Small on eight images."""
    return train_classifier("mobilenet_v3_small")


@program
def resnet18_infer() -> Step:
    """Classifies one image in half precision."""
    model, image = image_model("resnet18").half().eval(), noise(1, 3, 224, 224, dtype=torch.float16)
    return torch.no_grad()(lambda: model(image))


@program
def bert_infer() -> Step:
    """Encodes 128 tokens with BERT-Base in half precision."""
    import transformers

    model, tokens = transformers.BertModel(transformers.BertConfig()).half().eval(), indices(1000, 1, 128)
    return torch.no_grad()(WRAP[-1](lambda: model(tokens).last_hidden_state))


@program
def llama_decode() -> Step:
    """Decodes one token with a 30-layer Llama. Its static cache has room for 4,096 steps."""
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=30, hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3
    )
    model, token = transformers.LlamaForCausalLM(config).half().eval(), indices(1000, 1, 1)
    cache = transformers.StaticCache(config=config, max_cache_len=4096)
    return torch.no_grad()(WRAP[-1](lambda: model(token, past_key_values=cache).logits))


@program
def sort_topk() -> Step:
    """The sorting that top-p and top-k sampling do, on eight rows of a 128,256-word vocabulary."""
    logits, k = noise(8, 128256), 50

    def step() -> Tensor:
        ranked = torch.sort(torch.softmax(logits, dim=-1), descending=True).values
        return torch.cumsum(ranked, dim=-1)[:, :k] + torch.topk(logits, k).values

    return step


@program
def googlenet_infer() -> Step:
    """Classifies one image with GoogLeNet, each of whose blocks has four paths."""
    from torchvision.models import googlenet

    model, image = googlenet(init_weights=False).half().eval(), noise(1, 3, 224, 224, dtype=torch.float16)
    return torch.no_grad()(lambda: model(image))


@program
def swin_infer() -> Step:
    """Classifies one image with Swin-T, which attends within shifted windows."""
    model, image = image_model("swin_t").half().eval(), noise(1, 3, 224, 224, dtype=torch.float16)
    return torch.no_grad()(lambda: model(image))


@program
def clip_infer() -> Step:
    """Scores one image against four texts with CLIP's two towers."""
    import transformers

    model = transformers.CLIPModel(transformers.CLIPConfig()).half().eval()
    image, texts = noise(1, 3, 224, 224, dtype=torch.float16), indices(1000, 4, 16)
    return torch.no_grad()(lambda: model(input_ids=texts, pixel_values=image).logits_per_image)


@program
def conformer_train() -> Step:
    """Trains four layers of torchaudio's Conformer on four utterances of 100 frames."""
    from torchaudio.models import Conformer

    layers = Conformer(144, num_heads=4, ffn_dim=576, num_layers=4, depthwise_conv_kernel_size=31).conformer_layers
    frames, optimizer = noise(100, 4, 144), torch.optim.AdamW(layers.parameters(), fused=True, capturable=True)
    return descend(optimizer, lambda: reduce(lambda x, layer: layer(x, None), layers, frames).square().mean())


@program
def t5_train() -> Step:
    """Trains an encoder and a decoder of three layers each to translate four sequences of 32 tokens."""
    import transformers

    model = transformers.T5Model(transformers.T5Config(vocab_size=2000, num_layers=3, use_cache=False))
    source, target = indices(2000, 4, 32), indices(2000, 4, 32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)
    return descend(optimizer, lambda: model(source, decoder_input_ids=target).last_hidden_state.square().mean())


@program
def qwen_decode() -> Step:
    """Decodes one token for each of four sequences with Qwen2.5-0.5B."""
    import transformers

    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(num_hidden_layers=24, **sizes)
    model, tokens = transformers.Qwen2ForCausalLM(config).bfloat16().eval(), indices(1000, 4, 1)
    cache = transformers.StaticCache(config=config, max_cache_len=4096)
    return torch.no_grad()(lambda: model(tokens, past_key_values=cache).logits)


@program
def vit_train() -> Step:
    """Trains ViT-B/32 on eight images, with dropout and clipped gradients."""
    from torchvision.models import vit_b_32

    model, images, labels = vit_b_32(dropout=0.1), noise(8, 3, 224, 224), indices(1000, 8)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)

    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    optimizer.register_step_pre_hook(clip)
    return descend(optimizer, lambda: nn.functional.cross_entropy(model(images), labels))


@program
def wav2vec2_infer() -> Step:
    """Encodes one second of speech with the base model of wav2vec 2.0."""
    from torchaudio.models import wav2vec2_base

    model, sound = wav2vec2_base().half().eval(), noise(1, 16_000, dtype=torch.float16)
    return torch.no_grad()(lambda: model(sound)[0])


def wide_llama() -> tuple[Any, Any]:
    """Six layers with the widths of Llama 3 8B."""
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=6, hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8
    )
    return config, transformers.LlamaForCausalLM(config).bfloat16().eval()


@program
def wide_decode() -> Step:
    """Decodes one token for each of eight sequences with the wide Llama."""
    import transformers

    (config, model), tokens = wide_llama(), indices(1000, 8, 1)
    cache = transformers.StaticCache(config=config, max_cache_len=1024)
    return torch.no_grad()(lambda: model(tokens, past_key_values=cache).logits)


@program
def wide_prefill() -> Step:
    """Reads a prompt of 2,048 tokens with the wide Llama."""
    model, prompt = wide_llama()[1], indices(1000, 1, 2048)
    return torch.no_grad()(lambda: model(prompt, use_cache=False, logits_to_keep=1).logits)


@program
def wide_train() -> Step:
    """Trains six layers with GPT-2's widths on eight sequences of 1,024 tokens."""
    layer = nn.TransformerEncoderLayer(768, 12, 3072, dropout=0, activation="gelu", batch_first=True, norm_first=True)
    encoder, tokens = nn.TransformerEncoder(layer, num_layers=6), noise(8, 1024, 768)
    optimizer = torch.optim.AdamW(encoder.parameters(), capturable=True)
    return descend(optimizer, lambda: encoder(tokens).square().mean())


@program
def simulator() -> Step:
    """Advances 4,096 carts with poles by eight substeps, and resets those that have fallen."""
    state, push, returns = noise(4096, 4), noise(4096), torch.zeros(4096)

    def substep(now: Tensor) -> Tensor:
        _, speed, angle, spin = now.unbind(1)
        sin, cos = angle.sin(), angle.cos()
        pull = (10 * push.clamp(-1, 1) + 0.05 * spin.square() * sin) / 1.1
        turning = (9.8 * sin - cos * pull - 0.01 * spin) / (0.5 * (4 / 3 - 0.1 * cos.square() / 1.1))
        driving = pull - 0.05 * turning * cos / 1.1 - 0.1 * speed.sign() * (speed.abs() + 1).log()
        return now + 0.0025 * torch.stack([speed, driving, spin, turning], 1)

    def step() -> Tensor:
        after = reduce(lambda now, _: substep(now), range(8), state)
        has_fallen = (after[:, 0].abs() > 2.4) | (after[:, 2].abs() > 1.2)
        state.copy_(torch.where(has_fallen[:, None], 0.01, after))
        returns.add_(1 - 0.1 * after.square().sum(1)).mul_(~has_fallen)
        return torch.cat([state[:, :2], state[:, 2:3].sin(), state[:, 2:3].cos(), state[:, 3:]], 1)

    return step


def warm_up(step: Step) -> torch.cuda.Stream:
    """Has the step's libraries allocate and load what they need, for the stream that it gives."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    return stream


def capture(step: Step) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph, stream=warm_up(step)):
        step()
    return graph
