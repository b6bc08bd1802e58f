"""Reads lists of arguments as JSON, and prints what SGLang's own parser makes of each: its values, or its complaint.

Run it with an interpreter that has torch and transformers. SGLang's parser imports GPU and vision libraries that it
does not use, so a mock stands in for each of those.
"""

import argparse
import json
import sys
from unittest.mock import MagicMock

import transformers  # noqa: F401  It would take a mock for an installed library.

for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.functional", "torchvision.io"):
    sys.modules[name] = MagicMock(__spec__=None)

from sglang.srt.server_args import ServerArgs  # noqa: E402


class Parser(argparse.ArgumentParser):
    def error(self, message):
        raise ValueError(message)


def parsed(words):
    try:
        return vars(parser.parse_args(words))
    except ValueError as error:
        return str(error)


ServerArgs.add_cli_args(parser := Parser())
print(json.dumps([parsed(words) for words in json.load(sys.stdin)], default=str))
