"""LoRA fine-tuning under a cap with Hugging Face's Trainer: batchfit beside `auto_find_batch_size`."""

import time

from benchmarks import harness


def run(way):
    import torch
    import transformers

    from batchfit.transformers import attach
    from tools.rig import fine_tuning

    torch.set_num_threads(1)
    fine_tuning.warm_up("cpu")
    trainer, starts = fine_tuning.trainer("cpu", auto_find_batch_size=way == "auto_find_batch_size"), []

    class Starts(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            starts.append(trainer.get_total_train_batch_size(trainer.args))

    trainer.add_callback(Starts())
    trainer.remove_callback(transformers.PrinterCallback)
    if way != "no cap":
        harness.cap_process(fine_tuning.CAP)
    finder, started = attach(trainer, verbose=False) if way == "batchfit" else None, time.perf_counter()
    trainer.train()
    seconds, errors = time.perf_counter() - started, len(starts) - 1
    if finder:
        errors = len(finder.recoveries) + sum(trial.outcome == "out of memory" for trial in finder.result.trials)
    trainer.args.per_device_eval_batch_size = 2
    return errors, seconds, starts[-1], trainer.state.global_step, trainer.evaluate(trainer.train_dataset)["eval_loss"]


if __name__ == "__main__":
    harness.print_machine()
    harness.print_header("way", "errors", "seconds (of no cap)", "effective batch", "updates", "final loss")
    rows = {way: harness.isolated(run, way) for way in ("no cap", "batchfit", "auto_find_batch_size")}
    for way, (errors, seconds, effective, updates, loss) in rows.items():
        harness.print_row(
            way, errors, f"{seconds:.1f} ({seconds / rows['no cap'][1]:.2f})", effective, updates, f"{loss:.4f}"
        )
