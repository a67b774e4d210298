"""The form of a refusal: the place, the problem and the fix."""


def invalid(problem: str, fix: str) -> ValueError:
    return ValueError(f"{problem}\nhelp: {fix}")


def wrong_type(problem: str, fix: str) -> TypeError:
    return TypeError(f"{problem}\nhelp: {fix}")


def type_name(value: object) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"


def device_name(device: int | None) -> str:
    return "cpu" if device is None else f"cuda:{device}"
