"""Changes a module's class in place, so that its hooks and every reference to it stay valid."""

from typing import Any

from torch import nn

_MIXED: dict[tuple[type, tuple[type, ...]], type[nn.Module]] = {}


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    object.__setattr__(module, "__class__", kind)
    if "_old_forward" in vars(module):  # accelerate's hook calls this
        vars(module)["_old_forward"] = kind.forward.__get__(module)


def mixed(original: type, bases: tuple[type, ...], **members: Any) -> type[nn.Module]:
    """A class with those bases under the name of `original`, since transformers looks classes up by name."""
    if (original, bases) not in _MIXED:
        names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "dense_class": original}
        # pickle would find `original` under that name.
        pickling = {"__reduce_ex__": lambda self, _: (_blank, (original, bases, members), self.__getstate__())}
        _MIXED[original, bases] = type(original.__name__, bases, names | pickling | members)
    return _MIXED[original, bases]


def _blank(original: type, bases: tuple[type, ...], members: dict[str, Any]) -> nn.Module:
    return object.__new__(mixed(original, bases, **members))
