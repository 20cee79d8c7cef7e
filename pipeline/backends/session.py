"""Joins a pipeline to a pool. Jobs, the public API and the server all stand on this."""

import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ...configs.borrowing import borrowable
from ...configs.errors import SetupError
from ...configs.settings import Settings, is_int8
from ...models.registry import load_model, load_same_model
from ...workers.in_process import start_in_process
from ...workers.protocol import PoolClient
from ..answering import Pipeline, load_template
from ..templates import ChatTemplate
from .int8_notices import warn_if_int8_is_unused
from .kernel_notices import check_kernels

_OWN_SETTINGS = {"address", "pool", "detail", "chat_template", "served_model_name", "verbose"}  # of a run that joins

IsSmall = Callable[[Collection[str]], bool]  # of a job, given the kinds of media that the model takes


@dataclass(frozen=True)
class Session:
    client: PoolClient
    pipeline: Pipeline

    @classmethod
    def start(cls, settings: Settings, stack: contextlib.ExitStack, is_small: IsSmall | None = None) -> "Session":
        return cls.join(settings, stack) if settings.pool else cls.launch(settings, stack, is_small)

    @classmethod
    def launch(cls, settings: Settings, stack: contextlib.ExitStack, is_small: IsSmall | None = None) -> "Session":
        """A small job runs in this process, unless the settings say anything about workers."""
        began_at_s = time.time()
        check_kernels(settings)
        model = load_model(settings.model, settings.weights, settings.revision)
        template = load_template(model, settings)
        client: PoolClient
        if settings.in_process or (settings.leaves_workers_open and is_small and is_small(model.family.placeholders)):
            client = stack.enter_context(start_in_process(settings, model, template.text, began_at_s))
        else:
            from ...workers.launch import launch_pool  # Ray takes a second to import

            client = stack.enter_context(launch_pool(settings, model.id, template.text, began_at_s))
        warn_if_int8_is_unused(client.config)
        return cls(client, Pipeline(model, template, settings, client.config.precisions, client))

    @classmethod
    def join(cls, settings: Settings, stack: contextlib.ExitStack) -> "Session":
        from ...workers.launch import join_pool

        client = stack.enter_context(join_pool(settings))
        pool, given = client.config, {name: getattr(settings, name) for name in settings.model_fields_set}
        # A pool that borrows from other precisions cannot promise the bits of the one that it computes in.
        is_exact = not borrowable(pool.settings, pool.precisions) and not is_int8(pool.precisions.encoder)
        resolved = pool.precisions.decoder if is_exact else "auto"
        for name in {"model", "weights", "device", "encoder_device", "precision"} & given.keys():
            if given[name] not in (actual := getattr(pool.settings, name), resolved, "auto"):
                raise SetupError(f"{name} is {given[name]!r}, but the pool {settings.pool!r} has {actual!r}")
        if settings.revision not in (None, pool.settings.revision, pool.model.commit):
            raise SetupError(
                f"revision is {settings.revision!r}, but the pool {settings.pool!r} has {pool.model.commit!r}"
            )
        model = load_same_model(pool.model)
        template = load_template(model, settings) if settings.chat_template else ChatTemplate(pool.template)
        merged = pool.settings.model_copy(update={name: given[name] for name in _OWN_SETTINGS & given.keys()})
        return cls(client, Pipeline(model, template, merged, pool.precisions, client))
