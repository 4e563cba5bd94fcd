"""Reads a config.json so that no option goes unnoticed: each is used, found harmless, or refused by name."""

import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

from parigrad.core.errors import ArgumentError
from parigrad.models.architectures.option_names import is_harmless

_MAX_LAYERS, _MAX_SIZE = 1 << 10, 1 << 24


class Settings:
    """An option that is null counts as absent. `within` names the option that holds these."""

    def __init__(self, config: Mapping[str, Any], within: str = "") -> None:
        self.config, self._within = dict(config), within
        self._unread = {name: None for name, value in config.items() if value not in (None, {}, [])}

    def get(self, name: str, default: Any = None) -> Any:
        self._unread.pop(name, None)
        return default if self.config.get(name) is None else self.config[name]

    def refuse(self, name: str, cure: str) -> NoReturn:
        value = self.config.get(name)
        fault = "is missing" if value is None else f"= {json.dumps(value, default=str):.120} is not supported"
        raise ArgumentError(f"the option {self._within}{name:.80} {fault}. {cure}")

    def size(self, name: str, default: int | None = None, least: int = 1, most: int = _MAX_SIZE) -> int:
        value = self.get(name, default)
        if type(value) is not int or not least <= value <= most:
            self.refuse(name, f"It must be a whole number from {least} to {most}.")
        return value

    def layers(self, name: str, default: int) -> int:
        return self.size(name, default, most=_MAX_LAYERS)

    def divisor(self, name: str, whole: int, default: int | None) -> int:
        if whole % (value := self.size(name, default)):
            self.refuse(name, f"It must divide {whole}.")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(name, "It must be a finite number above 0.")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        return bool(self.choice(name, default, not default))

    def choice(self, name: str, *supported: Any) -> Any:
        """The first is the default."""
        if (value := self.get(name, supported[0])) not in supported:
            self.refuse(name, f"Use a model that has {' or '.join(map(json.dumps, supported))} there.")
        return value

    def group(self, name: str) -> "Settings":
        if not isinstance(value := self.get(name, {}), Mapping):
            self.refuse(name, "It must be an object of options.")
        return Settings(value, f"{self._within}{name}.")

    def ignore(self, *names: str) -> None:
        """For options that leave the maths as it is."""
        for name in names:
            self.get(name)

    def refuse_unread(self) -> None:
        for name in ("add_cross_attention", "is_encoder_decoder"):
            self.choice(name, False)
        for name in self._unread:
            # Whatever a group of options holds is about that group.
            if self._within or not is_harmless(name, self.config[name], has_own_code="auto_map" in self.config):
                self.refuse(name, "If it does not change what the model computes, remove it from the config.")
