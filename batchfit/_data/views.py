"""The user's own data object, but for a few attributes. Changes to either one show in both."""

from typing import Any

#: On the class of a view: its attributes that differ.
_OVERRIDDEN = "batchfit_overridden"


def _override(name: str, value: Any, shared: dict[str, Any]) -> property:
    values, at_first = {name: value}, shared.get(name)

    def read(view: Any) -> Any:
        # What the user sets on the original later on is meant for the run.
        was_set_by_user = not name.startswith("_") and shared.get(name) is not at_first
        return shared[name] if was_set_by_user else values[name]

    return property(read, lambda view, new: values.update({name: new}))


def view_of(original: Any, **overrides: Any) -> Any:
    """No constructor is called, since subclasses take all sorts of arguments."""
    kind: Any = type(original)
    members: dict[str, Any] = {name: _override(name, value, vars(original)) for name, value in overrides.items()}
    members[_OVERRIDDEN] = {*overrides, *getattr(kind, _OVERRIDDEN, ())}
    members |= {"__module__": kind.__module__, "__reduce_ex__": _reduce_to_plain}
    # Code that makes another of its kind gets the user's own class.
    members["__new__"] = lambda _, *args, **kwargs: _plain_class(kind)(*args, **kwargs)
    view = object.__new__(type(kind)(kind.__name__, (kind,), members))
    object.__setattr__(view, "__dict__", vars(original))
    return view


def _plain_class(kind: type) -> Any:
    return next(base for base in kind.__mro__ if not hasattr(base, _OVERRIDDEN))


def detached(value: Any) -> Any:
    """A view's shallow copy, of the user's class. Anything else is returned as it is."""
    if (names := getattr(type(value), _OVERRIDDEN, None)) is None:
        return value
    plain = object.__new__(_plain_class(type(value)))
    vars(plain).update(vars(value) | {name: detached(getattr(value, name)) for name in names})
    return plain


def _reduce_to_plain(view: Any, protocol: int) -> Any:
    plain = detached(view)
    return object.__new__, (type(plain),), plain.__getstate__()
