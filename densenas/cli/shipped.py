"""The `models` command."""

from dataclasses import asdict

from densenas.cli.options import Json
from densenas.cli.terminal import say, show_json, show_table
from densenas.models import config_of, file_of
from densenas.models.cards import cards
from densenas.runs.words import amount


def models(json: Json = False) -> None:
    """List the trained models that come with densenas, for --model.

    Example: densenas models
    """
    found = cards()
    if json:
        show_json(
            {
                card.name: asdict(card)
                | {"file": file_of(card.name), "config": config_of(card.name)}
                for card in found
            }
        )
        return
    sets = list(found[0].psnr)
    show_table(
        ["Model", "Scale", "Parameters", "Multiply-adds", *sets],
        [
            (
                card.name,
                f"×{card.scale}",
                f"{card.params:,}",
                amount(card.multi_adds),
                *(f"{card.psnr[name]:.2f}" for name in sets),
            )
            for card in found
        ],
    )
    say("\nMultiply-adds are for a 720p picture, and scores are PSNR in dB.")
    for data in dict.fromkeys(card.data for card in found):
        say(f"Data of {', '.join(card.name for card in found if card.data == data)}: {data}")
