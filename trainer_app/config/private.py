"""The private parts of Hydra and submitit that we rely on. A test fails when one moves."""

from typing import Any

from hydra.plugins.config_source import ConfigSource


def read_headers_after_a_bom() -> None:
    """Hydra misses `# @package _global_` after a byte order mark, as Notepad saves one, or after YAML's `---`."""
    read = ConfigSource._get_header_dict
    patched: Any = staticmethod(lambda config_text: read(config_text.removeprefix("\ufeff").removeprefix("---")))
    ConfigSource._get_header_dict = patched  # type: ignore[method-assign]


def expand_hosts(nodelist: str) -> list[str]:
    """Slurm's `gpu[01-02],cpu7` as names. submitit's public form reads only the allocation's list, not a step's."""
    from submitit.slurm.slurm import _parse_node_list

    return _parse_node_list(nodelist)


def sbatch_script(command: str, folder: str, parameters: dict[str, Any]) -> str:
    """The script that submitit would submit. Its executor needs Slurm, and makes folders."""
    from submitit.slurm.slurm import _make_sbatch_string

    return _make_sbatch_string(command, folder, **parameters)
