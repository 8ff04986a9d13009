"""Shows the surveys as a table with one row for each node."""

from trainer_app.config.schema import Config
from trainer_app.doctor.formatting import format_size
from trainer_app.doctor.survey import Survey
from trainer_app.phrases import count
from trainer_app.plan.plan import table


def survey_table(surveys: list[Survey], config: Config) -> str:
    """Returns the table's text."""
    rows = [
        (f"node {survey.node}", _describe_node(survey, config))
        for survey in surveys
        if survey.leads_node
    ]
    return table(rows)


def _describe_node(survey: Survey, config: Config) -> str:
    hardware = [
        survey.host,
        _describe_gpu_count(survey, config),
        count(survey.cores, "core"),
        _describe_shared_memory(survey),
    ]
    lines = [" · ".join(hardware)]
    for index, gpu in enumerate(survey.gpus.devices):
        memory = f"{format_size(gpu.free)} of {format_size(gpu.total)} free"
        lines.append(f"GPU {index}: {gpu.name}, {memory}")
    lines.append(" · ".join(f"{name} {version}" for name, version in survey.versions.items()))
    lines.append(f"{_describe_network(survey)} · {_describe_folder(survey)}")
    return "\n".join(lines)


def _describe_gpu_count(survey: Survey, config: Config) -> str:
    if config.trainer.accelerator == "cpu":
        return "GPUs not used"
    if survey.gpus.count is None:
        return "GPUs not checked"
    return count(survey.gpus.count, "GPU")


def _describe_shared_memory(survey: Survey) -> str:
    if survey.shared_memory is None:
        return "no /dev/shm"
    return f"{format_size(survey.shared_memory)} of shared memory"


def _describe_network(survey: Survey) -> str:
    interface = survey.interface.chosen
    text = f"interface {interface.name or 'auto'} ({interface.address or 'no address'})"
    port_states = survey.infiniband.port_states
    if port_states:
        active = [name for name, state in port_states.items() if state == "ACTIVE"]
        text += f" · InfiniBand {', '.join(active) or 'down'}"
    return text


def _describe_folder(survey: Survey) -> str:
    folder = survey.folder
    if folder.write_error is None:
        state = "not checked"
    elif folder.write_error:
        state = "not writable"
    else:
        state = "writable"

    text = f"{folder.path} is {state}"
    if survey.node == 0 or folder.shared is None:
        return text
    if folder.shared:
        return f"{text}, shared with node 0"
    return f"{text}, not shared"
