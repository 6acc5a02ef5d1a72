"""The devices that a model can be run on."""

from nnprec.errors import UserError

PLAIN_DEVICES = ("cuda", "cpu")  # which choose only the autocast policy


def parse_device(text: str) -> str:
    name = text.strip().lower()
    if name not in PLAIN_DEVICES:
        raise UserError(f"unknown device '{text}'", hint=f"use {' or '.join(PLAIN_DEVICES)}")
    return name
