"""What programs can rely on in the installed prefill-pool. A release's own Python runs this file to record it.

A surface maps each name to its parameters, and each parameter to its default or to `REQUIRED`.
"""

import dataclasses
import inspect
import json
from pathlib import Path
from unittest.mock import MagicMock

import typer
from pydantic import SecretStr

from prefill_pool import api
from prefill_pool.cli.main import app
from prefill_pool.configs.settings import Settings, load_settings
from prefill_pool.server.app import _build_app

REQUIRED = "required"


def surface():
    return dict([*_python_names(), *_commands("prefill-pool", typer.main.get_command(app)), *_routes(), *_settings()])


def breaks(old, new):
    """Each way in which a program written against `old` would fail, or act otherwise, with `new`."""
    for name, parameters in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        for parameter, default in parameters.items():
            if parameter not in new[name]:
                yield f"{name} has lost {parameter}"
            elif default not in (REQUIRED, new[name][parameter]):
                yield f"{name}: {parameter} was {default}, and is {new[name][parameter]}"
        added = {parameter: default for parameter, default in new[name].items() if parameter not in parameters}
        yield from (f"{name} also requires {parameter}" for parameter in added if added[parameter] == REQUIRED)


def settings_in(path):
    """The values that a settings file comes to, with paths relative to it."""

    def plain(value):
        return value.get_secret_value() if isinstance(value, SecretStr) else str(value.relative_to(path.parent))

    settings = load_settings(path)
    return json.loads(json.dumps({name: getattr(settings, name) for name in settings.model_fields_set}, default=plain))


def _python_names():
    for name in api.__all__:
        value = getattr(api, name)
        is_plain_error = inspect.isclass(value) and not inspect.isfunction(value.__init__)
        yield f"api.{name}", {} if is_plain_error else _parameters(value)
        if dataclasses.is_dataclass(value):
            yield from ((f"api.{name}.{field.name}", {}) for field in dataclasses.fields(value))
        for attribute, member in inspect.getmembers(value) if inspect.isclass(value) else []:
            if attribute in ("__enter__", "__exit__"):
                yield f"api.{name}.{attribute}", {}
            # The class methods take private types, so no program can call them.
            elif not (attribute.startswith("_") or hasattr(Exception, attribute) or inspect.ismethod(member)):
                yield f"api.{name}.{attribute}", _parameters(member) if inspect.isfunction(member) else {}


def _parameters(function):
    """A caller may rely on a parameter's name and on its place, so each is listed by itself."""
    found = {}
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        default = REQUIRED if parameter.default is parameter.empty else repr(parameter.default)
        if parameter.kind is parameter.VAR_POSITIONAL:
            found[f"* from place {place}"] = "()"
        elif parameter.kind is parameter.VAR_KEYWORD:
            found["**"] = "{}"
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            found[parameter.name] = default
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.POSITIONAL_ONLY):
            found[f"{parameter.name} at place {place}"] = default
    return found


def _commands(name, command):
    found, arguments = {}, [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        if parameter in arguments:
            spellings = [f"argument {arguments.index(parameter)}" + "..." * (parameter.nargs == -1)]
        else:
            spellings = [
                flag + " VALUE" * (not parameter.is_flag) for flag in parameter.opts + parameter.secondary_opts
            ]
        spellings += [f"${parameter.envvar}"] if parameter.envvar else []
        found |= dict.fromkeys(spellings, REQUIRED if parameter.required else repr(parameter.default))
    yield name, found
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", subcommand)


def _routes():
    # The routes are only listed, so what stands behind them can be mocks.
    schema = _build_app(*(MagicMock() for _ in inspect.signature(_build_app).parameters)).openapi()
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            fields = [
                (field["name"], field["required"], field["schema"])
                for field in route.get("parameters", [])
                if field["in"] != "path"
            ]
            for content in route.get("requestBody", {}).get("content", {}).values():
                body = schema["components"]["schemas"][content["schema"]["$ref"].rpartition("/")[2]]
                fields += [(name, name in body.get("required", []), it) for name, it in body["properties"].items()]
            found = {name: REQUIRED if required else repr(field.get("default")) for name, required, field in fields}
            yield f"{method.upper()} {path}", found


def _settings():
    yield "settings", {name: str(field.default) for name, field in Settings.model_fields.items()}
    for name, field in Settings.model_json_schema()["properties"].items():
        for form in field.get("anyOf", [field]):
            for choice in form.get("enum", [form["const"]] if "const" in form else []):
                yield f"setting {name} = {choice}", {}


if __name__ == "__main__":
    Path("surface.json").write_text(json.dumps(surface(), indent=1) + "\n")
    values = settings_in(Path("every-setting.toml").absolute())
    Path("every-setting.json").write_text(json.dumps(values, indent=1, sort_keys=True) + "\n")
