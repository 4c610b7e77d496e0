"""Units of length and time, and their spellings."""

# Each unit's size in metres or seconds, and its other spellings. The first is OME-Zarr's.
_LENGTHS: dict[str, tuple] = {
    "pm": (1e-12, "picometer"),
    "Å": (1e-10, "angstrom", "ångström"),
    "nm": (1e-9, "nanometer"),
    "µm": (1e-6, "micrometer", "um", "micron"),
    "mm": (1e-3, "millimeter"),
    "cm": (1e-2, "centimeter"),
    "dm": (1e-1, "decimeter"),
    "m": (1.0, "meter"),
    "km": (1e3, "kilometer"),
    "in": (0.0254, "inch", "inches"),
    "ft": (0.3048, "foot", "feet"),
}
_TIMES: dict[str, tuple] = {
    "ns": (1e-9, "nanosecond", "nsec"),
    "µs": (1e-6, "microsecond", "us", "usec"),
    "ms": (1e-3, "millisecond", "msec"),
    "s": (1.0, "second", "sec"),
    "min": (60.0, "minute"),
    "h": (3600.0, "hour", "hr"),
    "d": (86400.0, "day"),
}
_UNITS = _LENGTHS | _TIMES


def parse_length_unit(text: object) -> str | None:
    """Return the symbol of a unit of length, or None for pixels and arbitrary or unknown units."""
    return _find_symbol(text, _LENGTHS)


def parse_time_unit(text: object) -> str | None:
    return _find_symbol(text, _TIMES)


def get_unit_name(symbol: str) -> str:
    return str(_UNITS[symbol][1])


def get_unit_ratio(unit: str | None, other: str | None) -> float:
    """Return one `unit` expressed in `other`, or 1 unless both are lengths."""
    unit, other = parse_length_unit(unit), parse_length_unit(other)
    if unit is None or other is None:
        return 1.0
    return float(f"{_LENGTHS[unit][0] / _LENGTHS[other][0]:.15g}")  # 1000, not 999.9999999999999


def convert_to_seconds(duration: float, unit: str) -> float:
    """Convert a `duration` in the `unit` that `parse_time_unit` returned."""
    return float(duration * _TIMES[unit][0])


def _find_symbol(text: object, units: dict[str, tuple]) -> str | None:
    # Case folding also makes the micro sign a mu, and the ångström sign a letter.
    word = str(text).strip().casefold().replace("metre", "meter")
    for symbol, (_, *names) in units.items():
        if word in (symbol.casefold(), *names, *(f"{name}s" for name in names)):
            return symbol
    return None
