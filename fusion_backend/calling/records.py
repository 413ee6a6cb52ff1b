"""What a loaded model returns in place of the classes that a file cannot hold."""

from collections.abc import Mapping
from typing import Any, Self


class Record(dict[str, Any]):
    """A model-output class, a dataclass or a mapping. It reads by attribute, key and index."""

    def __init__(self, entries: Any = (), /, **optional: Any) -> None:
        """An optional field that is None reads by attribute alone, as in transformers."""
        super().__init__(entries, **{k: v for k, v in optional.items() if v is not None})
        self.__dict__.update({name: None for name, value in optional.items() if value is None})

    def __getattribute__(self, name: str) -> Any:
        # A field comes before a method: the layers of a cache have `keys` and `values`.
        if name in self and not name.startswith("__"):
            return self[name]
        return super().__getattribute__(name)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return Record.to_tuple(self)[key]
        return super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(dict.values(self))

    def __repr__(self) -> str:
        return f"Record({', '.join(f'{name}={value!r}' for name, value in dict.items(self))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Record, (list(dict.items(self)),), vars(self)


class NamedItems(tuple[Any, ...]):
    """A named tuple. It unpacks as one, and reads by attribute and key too."""

    _fields: tuple[str, ...]

    def __new__(cls, entries: Mapping[str, Any]) -> Self:
        items = super().__new__(cls, entries.values())
        vars(items).update(entries, _fields=tuple(entries))
        return items

    def __getitem__(self, key: Any) -> Any:
        return self._asdict()[key] if isinstance(key, str) else super().__getitem__(key)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def __repr__(self) -> str:
        return f"({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedItems, (self._asdict(),)
