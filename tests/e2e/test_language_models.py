"""Chat fine-tuning, LoRA and token shards, from the command line."""

import csv

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.oracle import layout
from tests.recipes.finetune.tiny import sums, write_lines, write_tiny_chat_model
from trainer_app.errors import Refused
from trainer_app.recipes.gpt import GPT
from trainer_app.recipes.tokens import TokenWindows

EXACT = ["trainer.precision=64-true", "trainer.log_every_n_steps=1"]
SMALL_GPT = {"layers": 1, "width": 8, "heads": 2, "context": 4, "vocab_size": 700}
TOKENS = ["data=tokens", *(f"model.{key}={value}" for key, value in SMALL_GPT.items()), *EXACT]
TOKENS += ["data.global_batch_size=12", "data.val_fraction=0.1", "trainer.max_steps=9"]
STOP = "+callbacks.stop._target_=on_gpu.StopOnRequest"
MIXTURE = "data.path={web: {path: web, weight: 3}, code: {path: code.npy, weight: 1}}"


@pytest.fixture
def shards(app):
    random = np.random.default_rng(0)
    (app.cwd / "web").mkdir()
    for name in "a.bin", "b.bin":
        random.integers(300, 700, 81, dtype=np.uint16).tofile(app.cwd / "web" / name)
    np.save(app.cwd / "code.npy", random.integers(0, 9, 61))
    return {"web": {"path": app.cwd / "web", "weight": 3}, "code": {"path": app.cwd / "code.npy", "weight": 1}}


def mean_loss(model, samples):
    tokens, targets = map(torch.stack, zip(*samples, strict=True))
    return F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()).item()


def test_a_mixture_is_one_run_on_any_layout_and_across_a_stop_and_a_move(app, shards):
    one = app.train(*TOKENS, MIXTURE, "data.num_workers=0", into="one")
    assert "web: 162 tokens in 2 shards · 75% of the samples · trains on 316 tokens = 2.26 epochs" in one.said

    app.train(*TOKENS, MIXTURE, *layout("2"), "data.num_workers=1", STOP, env={"STOP_AFTER": 6}, expect=143)
    (app.cwd / "web").rename(app.cwd / "moved")
    moved = MIXTURE.replace("path: web", "path: moved")
    message = app.refused(*TOKENS, moved.replace("weight: 3", "weight: 2"), "run_dir=run")
    assert "trains: data.train_dataset.path.web.weight was 3 and is now 2." in message
    run = app.train(*TOKENS, moved, "data.per_device_batch_size=5", "data.num_workers=0")
    assert "continuing from step 6" in run.said
    assert (run.weights - one.weights).abs().max() < 1e-9

    # The first step takes the mixture's first samples, and each source is scored by itself.
    shards["web"]["path"] = app.cwd / "moved"
    options = {"context": 4, "val_fraction": 0.1}
    torch.manual_seed(0)
    model, training = GPT(**SMALL_GPT).double(), TokenWindows(shards, **options)
    assert run.curve("train/loss")[1] == pytest.approx(mean_loss(model, [training[i] for i in range(12)]), abs=1e-9)
    model.load_state_dict(run.checkpoint()["state_dict"])
    code, web = (mean_loss(model, list(each)) for each in TokenWindows(shards, "val", **options).sources)
    expected = {"val/loss/code": code, "val/loss/web": web, "val/loss": 0.25 * code + 0.75 * web}
    assert {name: run.result["metrics"][name] for name in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.slow
def test_a_mixture_is_evaluated_from_where_a_source_is_now(app, shards):
    run = app.train(*TOKENS, MIXTURE, "checkpoint.monitor=val/loss", "test=true")
    assert run.json("evaluate-test")["metrics"].keys() == {"test/loss/code", "test/loss/web", "test/loss"}
    (app.cwd / "web").rename(app.cwd / "moved")
    app.run("command=evaluate", "run_dir=run", "data.path.web.path=moved", *layout("2"))
    scores = run.json("evaluate-val")["metrics"]
    assert scores == pytest.approx({name: run.result["metrics"][name] for name in scores}, abs=1e-9)
    assert "a mixture already" in app.refused("config_from=run", "data.path={new: {path: web, weight: 1}}")


@pytest.mark.slow
def test_a_branch_with_other_weights_goes_on_with_each_source_and_resumes(app, shards):
    task = [*TOKENS, "data.num_workers=1"]
    app.train(*task, MIXTURE, STOP, env={"STOP_AFTER": 2}, expect=143, into="first")
    swapped = "data.path={web: {path: code.npy, weight: 3}, code: {path: web, weight: 1}}"
    assert (
        "windows in data.path.web.path was 35 and is now 12" in app.run(*task, swapped, "run_dir=first", expect=2).err
    )

    task += [MIXTURE.replace("weight: 3", "weight: 1"), "ckpt_path=first/checkpoints/last.ckpt"]
    whole = app.train(*task, into="whole")
    assert whole.checkpoint()["trainer_app"]["recipe_state"]["taken"] == {"web": 18 + 41, "code": 6 + 41}
    assert "trains on 236 tokens" in whole.said
    app.train(*task, STOP, env={"STOP_AFTER": 5}, expect=143)
    assert torch.equal(app.train(*task[:-1]).weights, whole.weights)

    # Its first step takes the next six windows of each source.
    before, model = TokenWindows(shards, context=4, val_fraction=0.1), GPT(**SMALL_GPT).double()
    samples = [before[index] for index in range(len(before))]
    before.set_epoch(1)
    samples += [before[index] for index in range(len(before))]
    web, code = [each for each in samples if each[0][0] >= 300], [each for each in samples if each[0][0] < 300]
    model.load_state_dict(app["first"].checkpoint()["state_dict"])
    assert whole.curve("train/loss")[3] == pytest.approx(mean_loss(model, web[18:24] + code[6:12]), abs=1e-9)


def test_a_weight_of_zero_is_refused_by_the_plan_too(app):
    message = app.refused(*TOKENS, MIXTURE.replace("weight: 1", "weight: 0"), "command=plan")
    assert "data.path.code.weight=0 is not valid. It must be a number above 0." in message


def test_shards_as_text_get_a_warning(app, shards):
    said = app.train("data.path=web", "model.context=4", "trainer.max_steps=1", "model.sample_bytes=0").said
    assert said.count("warning: ") == said.count("use data=tokens") == 1


@pytest.mark.slow
def test_a_pretrained_model_trains_on_shards_that_fit_its_vocabulary(app, shards):
    from transformers import AutoModelForCausalLM

    write_tiny_chat_model(app.cwd / "tiny")
    task = ["experiment=finetune", "data=tokens", "model.pretrained=tiny", "data.context=4", "trainer.max_steps=1"]
    run = app.train(*task, "data.path=code.npy", "data.global_batch_size=5")
    net, training = (
        AutoModelForCausalLM.from_pretrained(app.cwd / "tiny"),
        TokenWindows(app.cwd / "code.npy", context=4),
    )
    expected = mean_loss(lambda tokens: net(tokens).logits, [training[index] for index in range(5)])
    assert run.curve("train/loss")[1] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(Refused, match="a.bin has the id .* only 258 tokens"):
        TokenWindows(app.cwd / "web", vocab_size=str(app.cwd / "tiny"))
    with pytest.raises(Refused, match="data.context=161 is more than the 160"):
        TokenWindows(app.cwd / "web", context=161, vocab_size=str(app.cwd / "tiny"))


@pytest.mark.slow
def test_lora_is_one_run_under_ddp_and_fsdp_and_exports_both_models(app):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    from trainer_app.recipes.finetune import CausalLM

    write_tiny_chat_model(app.cwd / "tiny", width=256)  # so wide that a sharded start pages its weights
    with open(app.cwd / "sums.csv", "w", newline="") as file:
        csv.writer(file).writerows([["prompt", "completion"], *([m["content"] for m in each[:2]] for each in sums(40))])
    task = ["experiment=finetune", "model.pretrained=tiny", "data.path=sums.csv", "model.lora.rank=3", *EXACT]
    task += ["model.lr=0.003", "trainer.max_steps=4", "data.global_batch_size=5", "data.num_workers=0"]
    one = app.train(*task, into="one")
    task += [
        *layout("2"),
        "trainer.strategy=fsdp",
        "data.per_device_batch_size=2",
        "model.activation_checkpointing=true",
    ]
    app.train(*task, STOP, env={"STOP_AFTER": 2}, expect=143)
    sharded = app.train(*task)
    assert "continuing from step 2" in sharded.said
    assert "warning" not in one.said + sharded.said
    assert sharded.curve("train/loss") == pytest.approx(one.curve("train/loss"), abs=1e-7)
    assert (sharded.weights - one.weights).abs().max() < 1e-6
    base_bytes = (app.cwd / "tiny" / "model.safetensors").stat().st_size
    saved = (sharded.path / "checkpoints" / "last.ckpt").resolve()
    assert sum(file.stat().st_size for file in saved.iterdir()) < base_bytes / 4
    assert (one.path / "checkpoints" / "last.ckpt").stat().st_size < base_bytes / 4

    assert "warning" not in app.run("command=export", "run_dir=run").text
    export, tokens = sharded.path / "export", torch.arange(20)[None]
    expected = CausalLM.load_from_checkpoint(export / "model.ckpt", pretrained=str(app.cwd / "tiny")).eval()(tokens)
    assert (expected - AutoModelForCausalLM.from_pretrained(app.cwd / "tiny")(tokens).logits).abs().max() > 0.1
    merged = AutoModelForCausalLM.from_pretrained(export / "pretrained")
    assert not any("lora" in name for name in merged.state_dict())
    adapters = [AutoPeftModelForCausalLM.from_pretrained(each) for each in (export / "adapter", sharded.path / "model")]
    for model in merged, *adapters:
        torch.testing.assert_close(model(tokens).logits.float(), expected.float(), rtol=0, atol=1e-4)

    write_tiny_chat_model(app.cwd / "tiny", seed=1, width=256)
    assert "does not have the weights that this adapter" in app.run("command=export", "run_dir=run", expect=2).err


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_real_chat_model_learns_with_lora_alike_on_one_rank_and_two(app):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    conversations = sums(14)
    write_lines(app.cwd / "sums.jsonl", [{"messages": messages} for messages in conversations])
    task = ["experiment=finetune", f"model.pretrained={name}", "data.path=sums.jsonl", "model.lora.rank=8"]
    task += ["model.lr=0.002", "data.global_batch_size=4", "data.shuffle=false", "data.num_workers=0"]
    task += ["data.val_fraction=0.15", "data.test_fraction=0", "trainer.max_steps=3"]
    task += ["trainer.log_every_n_steps=1", "trainer.val_check_interval=1"]
    one, two = (app.train(*task, *layout(shape), into=shape, seconds=420) for shape in ("1", "2"))
    assert "⟦Arr, 0!<|im_end|>\\n⟧" in one.said
    for metric in "train/loss", "val/loss":
        assert two.curve(metric) == pytest.approx(one.curve(metric), abs=1e-3)
    assert one.curve("val/loss")[3] < one.curve("val/loss")[1] - 0.3

    # The labels are found here from the model's special tokens, and not as the recipe finds them.
    tokenizer = AutoTokenizer.from_pretrained(name)
    batch = tokenizer.apply_chat_template(conversations[:4], padding=True, return_dict=True, return_tensors="pt")
    header = tokenizer.encode("<|im_start|>assistant\n")
    labels = torch.full_like(batch["input_ids"], -100)
    for row, tokens in enumerate(batch["input_ids"].tolist()):
        for start in range(len(header), len(tokens)):
            if tokens[start - len(header) : start] == header:
                end = tokens.index(tokenizer.eos_token_id, start) + 2  # and the line's end after it
                labels[row, start:end] = batch["input_ids"][row, start:end]
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(name).float()(**batch, labels=labels).loss.item()
    assert one.curve("train/loss")[1] == pytest.approx(expected, abs=1e-4)
