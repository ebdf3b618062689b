"""Names, numbers and lines, as a message words them."""

import math
from collections.abc import Iterable, Sequence

from .evidence import SourceLine
from .names import printable

MOST_LISTED = 4
#: Loss scales are powers of two, and above any usual count of micro-batches or ranks.
LEAST_LOSS_SCALE = 128


def quoted(name: str) -> str:
    """In quotes, since a layer may be called 0, or "and"."""
    return f"'{printable(name)}'" if name else "the model"


def listed(names: Iterable[str], most: int = MOST_LISTED) -> str:
    return shortened(list(map(quoted, dict.fromkeys(names))), most)


def shortened(words: list[str], most: int = MOST_LISTED) -> str:
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} more"]
    return joined(words, "and")


def joined(words: list[str], conjunction: str) -> str:
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}"


def count(number: int, noun: str) -> str:
    ending = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{'' if number == 1 else ending}"


def size(value: float) -> str:
    """Three significant digits, in plain figures where those are short."""
    if not math.isfinite(value) or value == 0:
        return f"{value:g}"
    if 100 <= abs(value) < 1e6:
        return f"{float(f'{value:.3g}'):,.0f}"
    return f"{value:.3g}" if 0.01 <= abs(value) < 100 else f"{value:.1e}"


def share(value: float) -> str:
    """Nearly all is not rounded up to all."""
    return "all" if value >= 1 else f"{min(value, 0.99):.0%}"


def place(line: SourceLine | None) -> str:
    """For the middle of a sentence, and nothing if the line is not known."""
    return f" ({printable(line.file)}:{line.number})" if line else ""


def error_in_words(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def portion(share: float) -> str:
    """A relative difference: in percent where that reads better."""
    if share >= 0.1 or share == 0:
        return f"{share:,.0%}"
    return f"{share:.1%}" if share >= 0.01 else f"{share:.1e}"


def times(ratio: float) -> str:
    return f"{float(f'{ratio:.2g}'):,.10g} times"


def contrasted(first: float, second: float) -> tuple[str, str]:
    """Both numbers, with enough digits to tell them apart."""
    digits = 4
    while digits < 17 and f"{first:.{digits - 1}g}" == f"{second:.{digits - 1}g}":
        digits += 1
    return f"{first:.{digits}g}", f"{second:.{digits}g}"


def factor_in_words(factor: float) -> str:
    if abs(factor) >= 100:
        return f"{factor:,.0f} times"
    if abs(factor - 1) < 0.01:
        return f"{contrasted(factor, 1)[0]} times"
    return f"{factor:#.3g} times"


def whole_multiple(factor: float) -> int | None:
    """The whole number, 2 or more, that the factor or its inverse is."""
    if not 0 < factor < math.inf:
        return None
    multiple = max(factor, 1 / factor)
    is_whole = math.isclose(multiple, round(multiple), rel_tol=0.03)
    return round(multiple) if is_whole and round(multiple) > 1 else None


def is_loss_scale(factor: float) -> bool:
    if not 0 < factor < math.inf:
        return False
    exponent = abs(math.log2(factor))
    is_power_of_two = abs(exponent - round(exponent)) < 0.015
    return is_power_of_two and 2 ** round(exponent) >= LEAST_LOSS_SCALE


def question_about(factor: float, losses: Sequence[float | None]) -> str:
    """The likeliest cause of a plain factor between two whole gradients."""
    if factor < 0:
        return "is the sign of the loss the same?"
    if is_loss_scale(factor):
        return "is a loss scale still in the gradients, or does one sum what the other averages?"
    first, second = losses
    # The losses have nothing like that factor between them.
    if first and second and abs(second / first - 1) < abs(factor - 1) / 100:
        return (
            "the losses are alike, so does one of them clip or divide .grad, or add it up "
            "over ranks or steps?"
        )
    if whole_multiple(factor):
        return (
            "is the loss divided by the number of micro-batches, and only once? "
            "A sum in place of a mean, over examples or ranks, does the same."
        )
    return "do both divide the loss by the same count of examples or tokens?"
