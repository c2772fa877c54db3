"""What `prefetch` returns: an object that passes for the loader, and moves its batches.

Frameworks shard a `DataLoader` by building another, in one of two ways. Lightning calls its class,
so each stand-in has a class of its own that knows the settings. accelerate hands its attributes
to another class, so the `collate_fn` that a stand-in shows carries them too.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import lru_cache, wraps
from types import GeneratorType, MethodType, new_class
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch.utils.data import DataLoader

from placement._prefetch.settings import Settings

_Batch = TypeVar("_Batch")
_LOADER, _EPOCH = "_placement_loader", "_placement_epoch"


def stand_in_for(loader: Any, settings: Settings) -> Any:
    kind = type(loader)
    bases: tuple[type, ...] = (StandIn,)
    if isinstance(loader, DataLoader):
        bases = (kind,) if issubclass(kind, StandIn) else (StandIn, kind)
    members: dict[str, Any] = {n: m for n, m in _SPECIAL_METHODS.items() if hasattr(kind, n)}
    # `isinstance` with a protocol, as in Lightning's checkpoints, reads only the class.
    members |= {n: _passed_on(n) for n in ("state_dict", "load_state_dict") if hasattr(loader, n)}
    members |= {"__module__": __name__, "placement_settings": settings, "placement_kind": kind}
    cls = new_class(kind.__name__, bases, exec_body=lambda body: body.update(members))
    return _around(loader, cls)


def _around(loader: Any, cls: type) -> Any:
    stand_in: Any = object.__new__(cls)
    _own_attributes(stand_in)[_LOADER] = loader
    return stand_in


def _own_attributes(stand_in: object) -> dict[str, Any]:
    attributes: dict[str, Any] = object.__getattribute__(stand_in, "__dict__")
    return attributes


def _loader(stand_in: object) -> Any:
    return _own_attributes(stand_in)[_LOADER]


def _passed_on(name: str) -> property:
    return property(lambda stand_in: getattr(_loader(stand_in), name))


def _next(stand_in: Any) -> Any:
    from placement._prefetch.epoch import Epoch

    own = _own_attributes(stand_in)
    if _EPOCH not in own:  # with no call of `__iter__`, which may start it again
        own[_EPOCH] = Epoch(_loader(stand_in), type(stand_in).placement_settings, lambda same: same)
    return next(own[_EPOCH])


@lru_cache(maxsize=1024)
def _for_a_stand_in(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a method of the loader's into one of the stand-in's, for which `self` is itself."""

    @wraps(function)
    def method(stand_in: object, /, *args: Any, **kwargs: Any) -> Any:
        result = function(_loader(stand_in), *args, **kwargs)
        return stand_in if result is _loader(stand_in) else result

    return method


# A stand-in has each of these only if its loader does.
_SPECIAL_METHODS: dict[str, Callable[..., Any]] = {
    "__len__": lambda stand_in: len(_loader(stand_in)),
    "__next__": _next,
    "__enter__": lambda stand_in: _for_a_stand_in(type(_loader(stand_in)).__enter__)(stand_in),
    "__exit__": lambda stand_in, *error: _loader(stand_in).__exit__(*error),
    "__del__": lambda stand_in: None,  # the loader may outlive it
}


class StandIn(Generic[_Batch]):
    """Yields its loader's batches on a device. Every attribute is the loader's."""

    # On the class. The loader is not, or it would last until the next collection of cycles.
    placement_settings: Settings
    placement_kind: type

    if TYPE_CHECKING:

        def __len__(self) -> int: ...

    def __init_subclass__(cls) -> None:
        """Keep the loader's own hook from running, which may register classes."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Build another loader of the same class, with the same settings."""
        if "collate_fn" in kwargs:
            kwargs["collate_fn"] = _as_the_loader_has_it(cls, kwargs["collate_fn"])
        return _around(cls.placement_kind(*args, **kwargs), cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __iter__(self) -> Iterator[_Batch]:
        from placement._prefetch.epoch import Epoch  # late, to keep `import` quick

        return Epoch(_loader(self), type(self).placement_settings)

    def __getattribute__(self, name: str) -> Any:
        own, loader = _own_attributes(self), _loader(self)
        if isinstance(loader, DataLoader):
            if name == "collate_fn":
                from placement._prefetch.carrier import carrying

                return carrying(loader.collate_fn, type(self).placement_settings)
            if name == "__dict__":
                return _Attributes(self)
            if name == "__init__":  # Lightning reads its signature
                return getattr(loader, name)
        # Frameworks know other loaders by their class too. A list's would promise its methods in C.
        if name == "__class__" and not isinstance(loader, (Mapping, Sequence, Set, GeneratorType)):
            return type(self) if issubclass(type(self), loader.__class__) else loader.__class__
        if name in own or (name.startswith("__") and name.endswith("__")):
            return object.__getattribute__(self, name)
        found = getattr(loader, name)
        if type(found) is MethodType and found.__self__ is loader:
            return MethodType(_for_a_stand_in(found.__func__), self)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "collate_fn":
            value = _as_the_loader_has_it(type(self), value)
        if _is_the_loaders(self, name):
            setattr(_loader(self), name, value)
        else:
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        if _is_the_loaders(self, name):
            delattr(_loader(self), name)
        else:
            object.__delattr__(self, name)

    def __bool__(self) -> bool:
        return bool(_loader(self))

    def __repr__(self) -> str:
        return f"prefetch({object.__repr__(_loader(self))})"

    def __reduce_ex__(self, protocol: object) -> Any:
        return stand_in_for, (_loader(self), type(self).placement_settings)

    def __copy__(self) -> Any:
        return _around(copy.copy(_loader(self)), type(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _around(copy.deepcopy(_loader(self), memo), type(self))


def _is_the_loaders(stand_in: object, name: str) -> bool:
    """Return False for a new attribute of a list or a generator, which has no room for one."""
    loader = _loader(stand_in)
    return hasattr(loader, "__dict__") or hasattr(loader, name)


def _as_the_loader_has_it(cls: type[StandIn[Any]], collate_fn: Any) -> Any:
    from placement._prefetch.carrier import not_carrying

    return not_carrying(collate_fn, cls.placement_settings)


class _Attributes(dict[str, Any]):
    """The result of `vars(stand_in)`, from which some programs build another loader."""

    def __init__(self, stand_in: Any) -> None:
        self._of_the_loader = vars(_loader(stand_in))
        super().__init__(self._of_the_loader)
        if "collate_fn" in self:
            super().__setitem__("collate_fn", stand_in.collate_fn)

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._of_the_loader[name] = value
