"""Reading a Serve config as Serve does, but refusing the keys that Serve would ignore."""

from pathlib import Path

import yaml
from ray.serve.schema import ServeDeploySchema

DEPLOY = Path(__file__).parents[2] / "deploy"


def read_serve_config(text):
    written = yaml.safe_load(text)
    understood = ServeDeploySchema.model_validate(written).model_dump(exclude_unset=True)
    assert understood == written
    return written


def serve_variables(config):
    """Each as its lines, less the comments."""
    variables = config["controller_options"]["runtime_env"]["env_vars"]
    return {name: [line for line in text.splitlines() if line[0] != "#"] for name, text in variables.items()}
