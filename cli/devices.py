"""The table that `prefill-pool devices` prints."""

from rich.table import Table

from ..configs.settings import Settings
from ..workers.cluster.placement import device_fault, resolve_precisions
from ..workers.cluster.ray_runtime import look_at_nodes
from .display import out


def print_devices(settings: Settings) -> None:
    nodes, failures = look_at_nodes(settings.address)
    table = Table("node", "device", "cores", "has", "would use", box=None)
    for node in nodes:
        for name, native in node.devices.items():
            chosen = settings.model_copy(update={"device": name, "encoder_device": None})
            precisions = resolve_precisions(nodes, chosen)
            used = device_fault(node, chosen, precisions) or node.device(name, precisions.encoder, None).precision
            table.add_row(node.address, name, str(len(node.cpus)) if name == "CPU" else "", ", ".join(native), used)
    for part in [table, *failures]:
        out.print(part)
