"""PyTorch programs of the kinds that people capture as CUDA graphs, with random weights.

Each function builds its program on the default device and returns one step of it.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

Step = Callable[[], object]
PROGRAMS: dict[str, Callable[[], Step]] = {}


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
    model, images, labels = image_model(name), torch.randn(8, 3, 224, 224), torch.randint(0, 1000, [8])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    return descend(optimizer, lambda: cross_entropy(model(images), labels))


@program
def kv_block_copy() -> Step:
    """Forks a sequence in a paged KV cache: four 32 KiB blocks of the keys and the values of 32 layers."""
    layers = [torch.randn(2, 64, 16, 8, 128, dtype=torch.float16) for _ in range(32)]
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
    start, dynamics = torch.randn(agents, observed), torch.randn(controls, observed)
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
    states = torch.randn(256, 64)
    optimizer = torch.optim.Adam(online.parameters(), capturable=True)
    learn = descend(optimizer, lambda: (online(states) - target(states)).square().mean())
    return lambda: (learn(), target.load_state_dict(online.state_dict()))


@program
def transformer_train() -> Step:
    """Trains a six-layer encoder on eight sequences of 128 tokens."""
    layer = nn.TransformerEncoderLayer(d_model=256, nhead=4, dim_feedforward=1024, batch_first=True)
    encoder, tokens = nn.TransformerEncoder(layer, num_layers=6), torch.randn(8, 128, 256)
    optimizer = torch.optim.AdamW(encoder.parameters(), capturable=True)
    return descend(optimizer, lambda: encoder(tokens).square().mean())


@program
def lstm_train() -> Step:
    """Trains a two-layer LSTM on 16 sequences of 32 steps."""
    lstm, sequences = nn.LSTM(input_size=128, hidden_size=256, num_layers=2), torch.randn(32, 16, 128)
    optimizer = torch.optim.Adam(lstm.parameters(), capturable=True)
    return descend(optimizer, lambda: lstm(sequences)[0].square().mean())


@program
def gcn_train() -> Step:
    """Trains a graph convolutional network on a random graph of Cora's size."""
    from torch_geometric.nn.models import GCN

    vertices, features, classes = 2708, 1433, 7
    model = GCN(in_channels=features, hidden_channels=64, num_layers=3, out_channels=classes, cached=True)
    inputs, edges = torch.randn(vertices, features), torch.randint(0, vertices, [2, 10556])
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
    model, image = image_model("resnet18").half().eval(), torch.randn(1, 3, 224, 224, dtype=torch.float16)
    return torch.no_grad()(lambda: model(image))


@program
def bert_infer() -> Step:
    """Encodes 128 tokens with BERT-Base in half precision."""
    import transformers

    model, tokens = transformers.BertModel(transformers.BertConfig()).half().eval(), torch.randint(0, 1000, [1, 128])
    return torch.no_grad()(lambda: model(tokens))


@program
def llama_decode() -> Step:
    """Decodes one token with a 30-layer Llama. Its static cache has room for 4,096 steps."""
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=30, hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3
    )
    model, token = transformers.LlamaForCausalLM(config).half().eval(), torch.tensor([[1]])
    cache = transformers.StaticCache(config=config, max_cache_len=4096)
    return torch.no_grad()(lambda: model(token, past_key_values=cache))


@program
def sort_topk() -> Step:
    """The sorting that top-p and top-k sampling do, on eight rows of a 128,256-word vocabulary."""
    logits, k = torch.randn(8, 128256), 50

    def step() -> Tensor:
        ranked = torch.sort(torch.softmax(logits, dim=-1), descending=True).values
        return torch.cumsum(ranked, dim=-1)[:, :k] + torch.topk(logits, k).values

    return step


def capture(step: Step) -> torch.cuda.CUDAGraph:
    """Warms the step up, so that its libraries have allocated and loaded what they need, and captures it."""
    graph, stream = torch.cuda.CUDAGraph(keep_graph=True), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph
