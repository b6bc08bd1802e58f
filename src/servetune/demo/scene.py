"""Lays out the demo: a spec, and the files that it names."""

import json
from pathlib import Path
from string import Template

from servetune.errors import ServetuneError


def write_demo(folder: Path) -> Path:
    """Returns the spec's path."""
    try:
        from servetune.demo import provision

        programs, weights = provision.llama_programs(), provision.weights()
    except ModuleNotFoundError as error:
        raise ServetuneError(f"the demo needs {error.name}; run `make demo`, or install the extra: .[demo]") from error
    template = Template(Path(__file__).with_name("demo.toml").read_text())
    values = {"server": programs / "llama-server", "weights": weights}
    spec = folder / "demo.toml"
    spec.write_text(
        template.substitute({name: json.dumps(str(path), ensure_ascii=False) for name, path in values.items()})
    )
    return spec
