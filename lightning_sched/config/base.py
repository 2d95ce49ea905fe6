"""`Config`: a frozen dataclass whose fields give it a parser, two file forms and builders."""

from __future__ import annotations

import codecs
import copy
import dataclasses
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, get_type_hints

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_sched.config import files
from lightning_sched.config.errors import ConfigError, in_file, shown, suggest, within
from lightning_sched.config.readers import Reader, check_tree, fold, reader_for, refuse_unknown_keys
from lightning_sched.config.sections import Family, find_section

if TYPE_CHECKING:
    from typing_extensions import Self

# Field metadata: Burn has no such field, so its layout omits the field while it is at its default.
NOT_IN_BURN = {"not_in_burn": True}

_FOUNDERS: dict[str, type[Config]] = {}  # of each family
# The classes by family, by type name, and by their module's file: a script is `__main__` and may be imported too.
_FAMILIES: dict[str, dict[str, dict[str, Any]]] = {}


class Config:
    """The base of every config.

    A direct subclass founds a family and names it: `class OptimizerConfig(Config, family="optimizer")`.
    With `union=True` it is only a base, and a tag tells its subclasses apart.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    _family: ClassVar[str]
    _in_union: ClassVar[bool]
    _tag: ClassVar[str]
    _burn_tag: ClassVar[str]
    _saves_tag: ClassVar[bool] = False  # Burn writes an enum with its tag, and a struct without
    _number_field: ClassVar[str | None] = None  # the field that a bare number stands for
    _old_names: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls, family: str = "", union: bool = False, tag: str = "") -> None:
        super().__init_subclass__()
        if family:
            cls._family, cls._in_union, _FOUNDERS[family] = family, union, cls
        cls._burn_tag = cls.__name__.removesuffix("Config")
        cls._tag = tag or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls._burn_tag).lower()
        if not union:  # a class that its module defines again, as a notebook's cell does, replaces the old one
            _FAMILIES.setdefault(cls._family, {}).setdefault(fold(cls._tag), {})[_file_of(cls.__module__)] = cls

    def __post_init__(self) -> None:
        for name, read in _prepare(type(self)).items():  # type: ignore[arg-type]
            with within(name):
                object.__setattr__(self, name, read(getattr(self, name)))
        self.validate()
        allow_in_checkpoints()

    def validate(self) -> None:
        """Check the rules that span several fields. A subclass may override it, and raise `ConfigError`."""

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Make a config from plain data.

        Args:
            value: A mapping with a `type` key, Burn's `{"Tag": {...}}`, a Hydra node, or a config.
                For a schedule it may also be a number, or a function of the step.
        """
        with within(cls._family):
            return cls._read_whole(value)

    @classmethod
    def load(cls, path: files.FilePath) -> Self:
        """Read a config from a file. From a whole project's file, read the section for this kind of config.

        Args:
            path: A `.json`, `.yaml` or `.yml` file.
        """
        with in_file(path), cls._section(files.read_file(path)) as section:
            return cls.parse(section)

    @classmethod
    def load_binary(cls, data: bytes) -> Self:
        """Read a config from the contents of a JSON file.

        Args:
            data: The file's bytes.
        """
        with cls._section(files.decode(data, "json")) as section:
            return cls.parse(section)

    def save(self, path: files.FilePath) -> None:
        """Write the config to a file. If that fails, an existing file stays whole.

        Args:
            path: A `.json` file gets Burn's layout, and a `.yaml` file gets `type:` keys.
        """
        with in_file(path):
            layout = files.layout_of(path)
            data = self._text(layout).encode()
            files.decode(data, layout)  # never write what the limits would refuse to load
        with files.replacing(path) as scratch:
            scratch.write_bytes(data)

    def __str__(self) -> str:
        try:
            return self._text("json")
        except ConfigError:  # it holds a callable
            return repr(self)

    def __getattr__(self, name: str) -> Callable[[Any], Self]:
        """Burn's builders: `config.with_<field>(value)` is a changed copy."""
        builders = [f"with_{field}" for field in field_names(type(self))]
        if name not in builders:
            fix = f"; {suggest(name, builders)}" if name.startswith("with_") else ""
            raise AttributeError(f"{type(self).__name__} has no attribute {name}{fix}")
        return lambda value: dataclasses.replace(self, **{name.removeprefix("with_"): value})

    def __reduce__(self) -> tuple[Any, ...]:
        module = () if is_ours(type(self)) else (type(self).__module__,)
        return _unpickle, (self._family, self._tag, field_values(self), *module)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(**copy.deepcopy(field_values(self), memo))

    @classmethod
    @contextmanager
    def _section(cls, data: Any) -> Iterator[Any]:
        """The part of a file that holds a config of this family. An error within it names that part."""
        own, every = _classes(cls._family), _classes()
        fields = [{name for variant in variants for name in field_names(variant)} for variants in (own, every)]
        name, section = find_section(data, Family(cls._family, {fold(variant._tag) for variant in own}, *fields))
        try:
            yield section
        except ConfigError as error:
            error._extend(f" (in the section {name})" if name else "")
            raise

    @classmethod
    def _read_whole(cls, value: Any) -> Self:
        """Read a value as it comes from outside, of any size, and perhaps from Hydra."""
        if OmegaConf.is_config(value):
            try:
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            except OmegaConfBaseException as error:
                raise ConfigError(str(error).splitlines()[0]) from None
        check_tree(value)
        return cls._read(value)

    @classmethod
    def _read(cls, value: Any) -> Self:
        if isinstance(value, cls):
            return value
        if isinstance(value, Config):
            raise ConfigError(f"expected {cls.__name__}, got {type(value).__name__}")
        variant, body = cls._untag(value) if cls._in_union and isinstance(value, Mapping) else (cls, value)
        if variant._number_field and not isinstance(body, Mapping):
            body = {variant._number_field: body}
        if not isinstance(body, Mapping):
            raise ConfigError(f"expected keys and values, got {shown(body)}")
        names = field_names(variant)
        given = dict(body)
        for old, new in variant._old_names.items():
            if old in given and new not in given:
                given[new] = given.pop(old)
        refuse_unknown_keys(list(given), names, variant._tag)
        for field in dataclasses.fields(variant):
            if field.name not in given and field.default is field.default_factory is dataclasses.MISSING:
                raise ConfigError(f"{variant._tag} needs this field", field.name)
        return variant(**given)

    @classmethod
    def _untag(cls, data: Mapping[Any, Any]) -> tuple[type[Self], Any]:
        """Split a mapping into the class that it names and that class's fields."""
        tag_key = next((key for key in data if str(key).lower() == "type"), None)
        if tag_key is not None:
            with within("type"):
                return cls._variant(data[tag_key]), {k: v for k, v in data.items() if k != tag_key}
        if len(data) == 1:
            ((key, body),) = data.items()
            is_tag = cls._family in _families_with(str(key)) or isinstance(body, Mapping)
            if is_tag and key not in field_names(cls):
                return cls._variant(key), body
        return cls._untagged_variant(data), data

    @classmethod
    def _variant(cls, tag: object) -> type[Self]:
        name = tag if isinstance(tag, str) else ""
        is_own = dataclasses.is_dataclass(cls) and fold(name) == fold(cls._tag)
        variant: type[Config] | None = cls if is_own else _only(_namesakes(cls._family, name).values(), name)
        if variant is None:
            others = _families_with(name)
            fix = f"it is a type of {others[0]}" if others else cls._type_hint(shown(tag).strip("'"))
            raise ConfigError(f"{shown(tag)} is not a type of {cls._family}; {fix}")
        if not issubclass(variant, cls):
            raise ConfigError(f"expected {cls._tag}, got {variant._tag}")
        return variant

    @classmethod
    def _type_hint(cls, tag: str) -> str:
        """The fix for a type that this family lacks."""
        return suggest(tag, (each._tag for each in variants_of(cls)))

    @classmethod
    def _untagged_variant(cls, data: Mapping[Any, Any]) -> type[Self]:
        if dataclasses.is_dataclass(cls):
            return cls
        fits = [each for each in _classes() if data and set(data) <= set(field_names(each))]
        options = [each._tag for each in fits if issubclass(each, cls)]
        if fits and not options:
            raise ConfigError(f"these are the fields of {fits[0]._family} settings ({fits[0].__name__})")
        options = options or [each._tag for each in variants_of(cls)]
        raise ConfigError(f"the type is not given; add a key `type`, one of {', '.join(options)}")

    def _text(self, layout: str) -> str:
        with within(self._family):
            if layout == "json":
                return files.encode(to_data(self, burn=True) if self._saves_tag else self._body(True), layout)
            return files.encode(to_data(self), layout)

    def _body(self, burn: bool) -> Any:
        """The fields as plain data, without the tag."""
        body = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not (burn and field.metadata == NOT_IN_BURN and value == field.default):
                with within(field.name):
                    body[field.name] = to_data(value, burn)
        return body


def to_data(value: Any, burn: bool = False) -> Any:
    """A config as built-in types, in the `type:` layout or in Burn's."""
    if isinstance(value, Config):
        body = value._body(burn)
        if not value._in_union:
            return body
        return {value._burn_tag: body} if burn else {"type": value._tag, **body}
    if isinstance(value, dict):
        return {key: to_data(item, burn) for key, item in value.items()}
    if not isinstance(value, tuple):
        return value
    items = []
    for index, item in enumerate(value):
        with within(index):
            items.append(to_data(item, burn))
    return items


def field_names(cls: type[Config]) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def field_values(config: Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in field_names(type(config))}


def variants_of(union: type[Config]) -> list[type[Config]]:
    """The classes of a family that a file can name."""
    return [each for each in _classes(union._family) if not each.__name__.startswith("_")]


def read_family(family: str, value: Any) -> Any:
    """Read a config of a family whose module imports the caller's."""
    return _FOUNDERS[family]._read(value)


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("lightning_sched.")


def _classes(family: str | None = None) -> list[Any]:
    families = _FAMILIES.values() if family is None else [_FAMILIES[family]]
    return [cls for tags in families for namesakes in tags.values() for cls in namesakes.values()]


def _families_with(tag: str) -> list[str]:
    return [family for family, tags in _FAMILIES.items() if fold(tag) in tags]


def _namesakes(family: str, tag: str) -> dict[str, Any]:
    return _FAMILIES.get(family, {}).get(fold(tag), {})


def _only(namesakes: Collection[Any], tag: str) -> Any:
    """The one class of this name, or `None`. Two classes may share a name until a file has to tell them apart."""
    if len(namesakes) > 1:
        modules = " and ".join("lightning_sched" if is_ours(each) else each.__module__ for each in namesakes)
        raise ConfigError(f"the modules {modules} each define the type {tag}; give your class another name")
    return next(iter(namesakes), None)


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or module


def allow_in_checkpoints() -> None:
    """Let a weights-only `torch.load` rebuild configs. It acts once, at the first call after torch is imported."""
    if "torch.serialization" in sys.modules:
        _add_safe_global()


@cache
def _add_safe_global() -> None:
    # A group's schedule is saved through `encode`, which torch allows by itself in versions after 2.4.
    sys.modules["torch.serialization"].add_safe_globals([_unpickle, codecs.encode])


def _unpickle(family: str, tag: str, fields: dict[str, Any], module: str | None = None) -> Config:
    # Checkpoints hold this function's name and module: neither may change.
    namesakes = _namesakes(family, tag)
    variant = namesakes.get(_file_of(module)) if module else None
    # Our own classes are saved without a module, and so were users' in format 1.
    fitting = [each for each in namesakes.values() if set(fields) <= set(field_names(each))] or namesakes.values()
    variant = variant or _only([each for each in fitting if is_ours(each) != bool(module)] or fitting, tag)
    if variant is None:
        raise ConfigError(f"{shown(tag)} is not a known type; import the module that defines it", family)
    config: Config = variant(**fields)
    return config


@cache
def _prepare(cls: type[Config]) -> dict[str, Reader]:
    """Finish a class at its first use, which is after `@dataclass` has run. Return its fields' readers."""
    cls.__setattr__ = _refuse_change  # type: ignore[assignment, method-assign]
    hints = get_type_hints(cls, include_extras=True)
    return {name: reader_for(hints[name]) for name in field_names(cls)}


def _refuse_change(self: Config, name: str, value: object) -> None:
    # Lightning's loggers assign each field of a hyperparameter to itself, and fail if that raises.
    if name not in vars(self) or vars(self)[name] != value:
        raise dataclasses.FrozenInstanceError(f"a config is frozen; with_{name}(value) makes a changed copy")
