"""Finds the faults in the surveys: those of one node, and those where nodes differ."""

from collections import Counter

from trainer_app.config.schema import Config
from trainer_app.doctor.findings import Findings
from trainer_app.doctor.formatting import format_size
from trainer_app.doctor.survey import Survey
from trainer_app.phrases import count

_MIN_SHARED_MEMORY = 256 * 2**20  # a container's default is 64 MiB
_SHARED_MEMORY_PER_RANK = 64 * 2**20


def judge(surveys: list[Survey], config: Config, findings: Findings) -> None:
    """Adds to `findings` all that the surveys of all agents show."""
    node_surveys = [survey for survey in surveys if survey.leads_node]
    spans_hosts = len({survey.host for survey in node_surveys}) > 1
    ranks_by_node = Counter[int]()
    for survey in surveys:
        ranks_by_node[survey.node] += len(survey.gpus.rank_gpus)

    _add_reported_faults(surveys, findings)
    for survey in node_surveys:
        _judge_folder(survey, findings)
        _judge_shared_memory(survey, ranks_by_node[survey.node], config, findings)
        _judge_gpus(survey, findings)
        _judge_infiniband(survey, spans_hosts, findings)
    _compare_versions(node_surveys, findings)
    _compare_ranks(surveys, findings)


def ranks_can_start(surveys: list[Survey]) -> bool:
    """Returns whether all agents would start the same kind of ranks, on a usable interface."""
    if any(survey.interface.fault or not survey.gpus.rank_gpus for survey in surveys):
        return False
    return len({_describe_ranks(survey) for survey in surveys}) == 1


def _add_reported_faults(surveys: list[Survey], findings: Findings) -> None:
    """Adds the faults that the agents found themselves, once for each node."""
    added = set()
    for survey in surveys:
        for fault in survey.interface.fault, survey.gpus.fault:
            if fault and (survey.node_name, fault) not in added:
                added.add((survey.node_name, fault))
                findings.add_fault(survey.node_name, fault)


def _judge_folder(survey: Survey, findings: Findings) -> None:
    folder = survey.folder
    if folder.write_error is None:
        findings.add_unchecked("the run folder")
    elif folder.write_error:
        findings.add_fault(
            survey.node_name,
            f"cannot write to {folder.path} ({folder.write_error}).\n"
            "Give a run_dir that you can write to.",
        )
    elif folder.shared is False:
        findings.add_note(
            survey.node_name,
            f"{folder.path} is not shared with node 0. "
            "That works: the logs and predictions then stay there.",
        )


def _judge_shared_memory(survey: Survey, ranks: int, config: Config, findings: Findings) -> None:
    has_workers = any(workers != 0 for workers in config.data.num_workers.values())
    is_used = has_workers or bool(survey.gpus.count)
    if not is_used or survey.shared_memory is None:
        return
    needed = max(_MIN_SHARED_MEMORY, ranks * _SHARED_MEMORY_PER_RANK)
    if survey.shared_memory < needed:
        findings.add_fault(
            survey.node_name,
            f"too little shared memory: /dev/shm has {format_size(survey.shared_memory)} free, "
            f"and loader workers and NCCL need at least {format_size(needed)}.\n"
            "Enlarge it (docker run --shm-size=8g), or on the CPU set data.num_workers=0.",
        )


def _judge_gpus(survey: Survey, findings: Findings) -> None:
    if survey.gpus.count is None and not survey.gpus.fault:
        findings.add_unchecked("the GPUs")
    for index, gpu in enumerate(survey.gpus.devices):
        if gpu.free < gpu.total / 2:
            findings.add_note(
                survey.node_name,
                f"another process holds most of GPU {index}. Choose others with trainer.devices.",
            )


def _judge_infiniband(survey: Survey, spans_hosts: bool, findings: Findings) -> None:
    infiniband = survey.infiniband
    if not infiniband.fault or infiniband.disabled:
        return
    if spans_hosts:
        findings.add_fault(survey.node_name, infiniband.fault)
    else:  # one host does not need it
        findings.add_note(survey.node_name, infiniband.fault)


def _compare_versions(node_surveys: list[Survey], findings: Findings) -> None:
    """Blames the nodes whose version differs from the commonest, or in a tie from node 0's."""
    versions_by_package: dict[str, dict[str, str]] = {}
    for survey in node_surveys:
        for package, version in survey.versions.items():
            versions_by_package.setdefault(package, {})[survey.node_name] = version

    for package, by_node in versions_by_package.items():
        usual, _ = Counter(by_node.values()).most_common(1)[0]
        example = next(name for name, version in by_node.items() if version == usual)
        for node_name, version in by_node.items():
            if version != usual:
                findings.add_fault(
                    node_name,
                    f"mismatched versions: {package} is {version}, but {usual} on {example}.\n"
                    "Install the same on every node, or start all of them from one environment.",
                )


def _compare_ranks(surveys: list[Survey], findings: Findings) -> None:
    """Blames the nodes that would start other ranks than the first node that can start any."""
    ranks_by_node = {
        survey.node_name: _describe_ranks(survey) for survey in surveys if survey.gpus.rank_gpus
    }
    if not ranks_by_node:
        return
    first_name, first_ranks = next(iter(ranks_by_node.items()))
    for node_name, ranks in ranks_by_node.items():
        if ranks != first_ranks:
            findings.add_fault(
                node_name,
                f"would start {ranks}, but {first_name} would start {first_ranks}.\n"
                "Set trainer.accelerator and trainer.devices.",
            )


def _describe_ranks(survey: Survey) -> str:
    """Returns, for example, "2 GPU ranks". The agent must have at least one rank."""
    rank_gpus = survey.gpus.rank_gpus
    kind = "CPU rank" if rank_gpus[0] is None else "GPU rank"
    return count(len(rank_gpus), kind)
