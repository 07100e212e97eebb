"""Settings of the super-resolution task."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from densenas.settings import Settings

MAX_BATCH_PIXELS = 2**24

Kernel = Literal["bicubic", "lanczos", "bilinear", "box"]
Share = Annotated[float, Field(ge=0, le=1)]
Blur = Annotated[float, Field(ge=0, le=8)]
Noise = Annotated[float, Field(ge=0, le=100)]
Quality = Annotated[int, Field(ge=1, le=100)]


class Degradation(Settings):
    """How small images differ from a clean bicubic reduction. Each patch draws its own values.

    A range is `[least, most]`, or one number. A list is drawn from evenly, so repeats add weight.

    >>> Degradation(jpeg=[50, 95], noise=2).noise
    (2.0, 2.0)
    """

    kernels: tuple[Kernel, ...] = Field(default=("bicubic",), min_length=1)
    """What reduces the large image."""

    blur: tuple[Blur, Blur] | None = None
    """The range of a Gaussian's σ, in pixels of the small image."""

    noise: tuple[Noise, Noise] | None = None
    """The range of Gaussian noise's σ, in levels of 255."""

    jpeg: tuple[Quality, Quality] | None = None
    """The range of libjpeg's quality."""

    chroma: tuple[Literal[444, 422, 420], ...] = Field(default=(420,), min_length=1)
    """JPEG's chroma sampling."""

    blur_share: Share = 1.0
    noise_share: Share = 1.0
    jpeg_share: Share = 1.0

    @property
    def reduces(self) -> bool:
        """Whether it makes small images of its own."""
        return set(self.kernels) != {"bicubic"}

    @property
    def degrades(self) -> bool:
        return self.reduces or any((self.blur, self.noise, self.jpeg))

    @field_validator("kernels", "chroma", mode="before")
    @classmethod
    def _one_choice_will_do(cls, value: Any) -> Any:
        return _listed(value)

    @field_validator("blur", "noise", "jpeg", mode="before")
    @classmethod
    def _one_number_will_do(cls, value: Any) -> Any:
        if value is None:
            return None
        ends = _listed(value)
        if len(ends) not in (1, 2) or any(isinstance(end, bool) for end in ends):
            raise ValueError(f"give one number or [least, most], not {value!r:.60}.")
        return ends[0], ends[-1]

    @field_validator("blur", "noise", "jpeg")
    @classmethod
    def _least_first(cls, ends: tuple[float, float] | None) -> tuple[float, ...] | None:
        return ends and tuple(sorted(ends))


class DataSettings(Degradation):
    """Which images to train on, how to degrade them, and how to cut them into batches.

    >>> DataSettings(train="photos", patch=48).train[0].name
    'photos'
    """

    train: tuple[Path, ...] = ()
    """Folders of training images. With none, photographs that come with scikit-image are used."""

    val: Path | None = None
    """A folder of validation images. Without it, a few training images are held back."""

    batch: int = Field(default=8, ge=1, le=4096)
    """Patches in a batch."""

    patch: int = Field(default=24, ge=4, le=2048)
    """The side of a patch, in pixels."""

    retrain_patch: int | None = Field(default=None, ge=4, le=2048)
    """The side of a patch in retraining, where it differs."""

    patch_of: Literal["small", "large"] = "small"
    """The image on which the side of a patch is measured."""

    generated: float = Field(default=0.0, ge=0, le=1)
    """The share of training patches that come from generated dead-leaves images."""

    zooms: tuple[Annotated[float, Field(ge=0.1, lt=1)], ...] = Field(default=(), max_length=16)
    """Also train on the images reduced to these shares of their sides."""

    recolour: float = Field(default=0.0, ge=0, le=1)
    """The share of training patches whose channels are shuffled, half of them as negatives."""

    dithered: Share = 0.0
    """The share of training patches that get checks or dithering, and teach only their colour."""

    candidates: int = Field(default=1, ge=1, le=16)
    """Each training patch is the most detailed of this many."""

    cache: Path | None = None
    """Where decoded images are kept. Without it: $DENSENAS_CACHE, or the user's cache folder."""

    @field_validator("train", "zooms", mode="before")
    @classmethod
    def _one_will_do(cls, value: Any) -> Any:
        return _listed(value)

    @model_validator(mode="after")
    def _batch_is_of_a_sane_size(self) -> "DataSettings":
        side = max(self.patch, self.retrain_patch or 0)
        if self.batch * side**2 > MAX_BATCH_PIXELS:
            raise ValueError(
                f"{self.batch} patches of {side}×{side} are more than {MAX_BATCH_PIXELS:,} pixels."
                " Lower batch or patch."
            )
        return self


class LossSettings(Settings):
    """The loss (1 − β)·L1 + β·L∞ + fourier·F, with L∞ taken for each image and averaged.

    All three terms see the error with its colour scaled by `chroma`.

    >>> LossSettings(beta=0.002).beta
    0.002
    """

    beta: float = Field(default=0.0, ge=0, le=1)
    """The weight of L∞. The CRDN paper tries 0.002 to 0.01."""

    fourier: float = Field(default=0.0, ge=0, le=100)
    """The weight of F, the L1 of the error's orthonormal Fourier transform. Try 3."""

    chroma: float = Field(default=1.0, gt=0, le=1)
    """The weight of an error in colour, against one in luma, to which the eye is more alert."""


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)
