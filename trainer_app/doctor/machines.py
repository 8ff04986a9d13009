"""Shows the nodes' surveys, and finds the faults in them."""

from collections import Counter

from trainer_app.config.schema import Config
from trainer_app.doctor.findings import Findings, size
from trainer_app.doctor.survey import Survey
from trainer_app.plan.batch import count

_LEAST_SHARED = 256 * 2**20  # a container's default is 64 MiB
_SHARED_PER_RANK = 64 * 2**20


def row(survey: Survey, config: Config) -> tuple[str, str]:
    shared = (
        "no /dev/shm"
        if survey.shared_memory is None
        else f"{size(survey.shared_memory)} of shared memory"
    )
    gpus = "GPUs not checked" if survey.visible is None else count(survey.visible, "GPU")
    gpus = "GPUs not used" if config.trainer.accelerator == "cpu" else gpus
    lines = [f"{survey.host} · {gpus} · {count(survey.cores, 'core')} · {shared}"]
    lines += [
        f"GPU {n}: {g['name']}, {size(g['free'])} of {size(g['total'])} free"
        for n, g in enumerate(survey.gpus)
    ]
    lines.append(" · ".join(f"{name} {version}" for name, version in survey.versions.items()))
    active = [name for name, state in survey.adapters.items() if state == "ACTIVE"]
    network = f"interface {survey.interface or 'auto'} ({survey.address or 'no address'})"
    network += f" · InfiniBand {', '.join(active) or 'down'}" * bool(survey.adapters)
    folder = (
        "not checked"
        if survey.unwritable is None
        else "not writable"
        if survey.unwritable
        else "writable"
    )
    if survey.node and survey.shared is not None:
        folder += ", shared with node 0" if survey.shared else ", not shared"
    return f"node {survey.node}", "\n".join([*lines, f"{network} · {survey.folder} is {folder}"])


def judge(surveys: list[Survey], config: Config, findings: Findings) -> None:
    leads = [survey for survey in surveys if survey.leads]
    ranks = Counter[int]()
    for survey in surveys:
        ranks[survey.node] += len(survey.ranks)
    for who, fault in dict.fromkeys(
        (s.who, f) for s in surveys for f in (s.interface_fault, s.gpu_fault) if f
    ):
        findings.fault(who, fault)
    for survey in leads:
        _folder(survey, findings)
        _shared_memory(survey, ranks[survey.node], config, findings)
        _gpus(survey, findings)
        if survey.infiniband_fault and not survey.infiniband_off:
            if len({each.host for each in leads}) > 1:
                findings.fault(survey.who, survey.infiniband_fault)
            else:  # one host does not need it
                findings.note(survey.who, survey.infiniband_fault)
    _versions(leads, findings)
    _alike(surveys, findings)


def _folder(survey: Survey, findings: Findings) -> None:
    if survey.unwritable is None:
        findings.no_time("the run folder")
    elif survey.unwritable:
        fix = "Give a run_dir that you can write to."
        findings.fault(survey.who, f"cannot write to {survey.folder} ({survey.unwritable}).\n{fix}")
    elif survey.shared is False:
        text = f"{survey.folder} is not shared with node 0. That works: the logs and predictions then stay there."
        findings.note(survey.who, text)


def _shared_memory(survey: Survey, ranks: int, config: Config, findings: Findings) -> None:
    needed = max(_LEAST_SHARED, ranks * _SHARED_PER_RANK)
    used = survey.visible or any(workers != 0 for workers in config.data.num_workers.values())
    if used and survey.shared_memory is not None and survey.shared_memory < needed:
        findings.fault(
            survey.who,
            f"too little shared memory: /dev/shm has {size(survey.shared_memory)} free, and loader workers and NCCL "
            f"need at least {size(needed)}.\n"
            "Enlarge it (docker run --shm-size=8g), or on the CPU set data.num_workers=0.",
        )


def _gpus(survey: Survey, findings: Findings) -> None:
    if survey.visible is None and not survey.gpu_fault:
        findings.no_time("the GPUs")
    for number, gpu in enumerate(survey.gpus):
        if gpu["free"] < gpu["total"] / 2:
            findings.note(
                survey.who,
                f"another process holds most of GPU {number}. Choose others with trainer.devices.",
            )


def _versions(leads: list[Survey], findings: Findings) -> None:
    """The odd ones are those that differ from the most, or in a tie from node 0."""
    for package in dict.fromkeys(name for survey in leads for name in survey.versions):
        having = [survey for survey in leads if package in survey.versions]
        usual = Counter(survey.versions[package] for survey in having).most_common(1)[0][0]
        example = next(survey for survey in having if survey.versions[package] == usual)
        for survey in having:
            if (own := survey.versions[package]) != usual:
                findings.fault(
                    survey.who,
                    f"mismatched versions: {package} is {own}, but {usual} on {example.who}.\n"
                    "Install the same on every node, or start all of them from one environment.",
                )


def _alike(surveys: list[Survey], findings: Findings) -> None:
    kinds = {
        survey.who: count(len(survey.ranks), "CPU rank" if survey.ranks[0] is None else "GPU rank")
        for survey in surveys
        if survey.ranks
    }
    first = next(iter(kinds), "")
    for who, kind in kinds.items():
        if kind != kinds[first]:
            fix = "Set trainer.accelerator and trainer.devices."
            findings.fault(
                who, f"would start {kind}, but {first} would start {kinds[first]}.\n{fix}"
            )


def can_start(surveys: list[Survey]) -> bool:
    kinds = {tuple(gpu is None for gpu in survey.ranks) for survey in surveys}
    return (
        len(kinds) == 1
        and () not in kinds
        and not any(survey.interface_fault for survey in surveys)
    )
