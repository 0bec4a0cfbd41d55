import dataclasses
import subprocess
import sys
import warnings

import keras
import numpy as np
import pytest
from keras.optimizers import SGD, Adam, schedules

import batchfit
from batchfit._plan.plan import Plan, WarmUp
from batchfit._trainers.keras.record import Record
from tests.keras.models import Gate, Observer, arrays, assert_same_weights, net, rate, sizer

X, Y = arrays()


def fit(model, *callbacks, size=10, **arguments):
    """Returns the rate of each batch."""
    observer = Observer()
    keras.utils.set_random_seed(0)
    model.fit(X, Y, batch_size=size, verbose=0, callbacks=[*callbacks, observer], **{"epochs": 2} | arguments)
    return observer.rates


@pytest.mark.parametrize(
    "schedule",
    [
        lambda peak, steps: schedules.CosineDecay(0.0, steps * 8 // 10, warmup_target=peak, warmup_steps=steps // 5),
        lambda peak, steps: schedules.PiecewiseConstantDecay([steps // 2], [peak, peak / 10]),
    ],
)
def test_schedules_are_scaled_and_end_on_the_last_step(schedule):
    model, typed = net(SGD(schedule(0.01, 40))), net(SGD(schedule(0.04, 10)))
    assert fit(model, callback := sizer()) == fit(typed, size=40)
    assert callback.result.learning_rate == pytest.approx(0.04)
    assert_same_weights(model, typed)


def test_a_schedule_of_the_users_is_scaled():
    class Flat(schedules.LearningRateSchedule):
        def __call__(self, step):
            return keras.ops.convert_to_tensor(0.01)

    model, typed = net(SGD(Flat())), net(SGD(0.04))
    fit(model, sizer())
    fit(typed, size=40)
    assert_same_weights(model, typed)


@pytest.mark.parametrize("schedule", [lambda epoch: 0.01 / 2**epoch, lambda epoch, last: last / 2 if epoch else last])
def test_a_scheduler_callback_keeps_the_scaling(schedule):
    scheduler = keras.callbacks.LearningRateScheduler(schedule)
    assert fit(net(), scheduler, sizer()) == pytest.approx([0.04] * 5 + [0.02] * 5)
    assert scheduler.schedule is schedule


@pytest.mark.parametrize("initial", [0.01, schedules.ExponentialDecay(0.01, 10, 1.0)])
def test_warm_up_ramps_from_the_old_rate_to_the_new(initial):
    assert fit(net(SGD(initial)), sizer(warmup_steps=6)) == pytest.approx(
        [*np.linspace(0.01, 0.04, 7), 0.04, 0.04, 0.04]
    )


def test_auto_warm_up_is_a_twentieth_of_the_run_unless_the_schedule_has_its_own():
    assert fit(net(), sizer(warmup_steps="auto"), epochs=8)[:4] == pytest.approx([0.01, 0.025, 0.04, 0.04])
    own = schedules.CosineDecay(0.001, 32, warmup_target=0.01, warmup_steps=8)
    assert fit(net(SGD(own)), sizer(warmup_steps="auto"))[0] == pytest.approx(0.004)


def test_a_run_that_is_left_with_few_updates_is_told():
    fit(net(), callback := sizer(50))
    assert "updates fall from 40 to 8" in str(callback.result)


def test_reduce_on_plateau_keeps_its_cut_through_the_warm_up():
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=0, min_delta=100)
    assert fit(net(), plateau, sizer(warmup_steps=12), epochs=3)[-1] == pytest.approx(0.02)


def test_a_second_fit_scales_once():
    model = net(SGD(schedules.PolynomialDecay(0.01, 80, 0.0)))
    rates = fit(model, sizer()) + fit(model, sizer())
    assert rates == pytest.approx(np.linspace(0.04, 0, 21)[:-1])


def test_a_saved_model_resumes_at_its_size_part_way_up_the_ramp():
    whole = fit(net(Adam(0.01)), sizer(warmup_steps=8))
    checkpoint = keras.callbacks.ModelCheckpoint("epoch{epoch}.keras")
    fit(net(Adam(0.01)), sizer(warmup_steps=8), checkpoint)
    resumed = fit(keras.saving.load_model("epoch1.keras"), sizer(100, warmup_steps=8), initial_epoch=1)
    assert resumed == pytest.approx(whole[5:])


def test_weights_alone_resume_without_scaling_twice():
    fit(first := net(), sizer(), epochs=1)
    first.save_weights("first.weights.h5")
    (second := net()).load_weights("first.weights.h5")
    assert fit(second, sizer(), initial_epoch=1) == pytest.approx([0.04] * 5)
    (third := net()).load_weights("first.weights.h5")
    with pytest.warns(batchfit.BatchFitWarning, match="may be scaled already"):
        assert fit(third, sizer(), epochs=1) == pytest.approx([0.04] * 5)


def test_a_new_fit_that_allows_more_searches_again():
    fit(model := net(), sizer(20), epochs=1)
    assert fit(model, sizer(40), epochs=1) == pytest.approx([0.04] * 5)


def test_a_callback_that_replaces_the_rate_stops_the_fit():
    model = net()
    own = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: model.optimizer.learning_rate.assign(0.01))
    with pytest.raises(batchfit.BatchFitError, match="undoes batchfit's factor of 4"):
        fit(model, own, sizer(), epochs=1)


GATE_KEEPS_NOTHING = pytest.mark.xfail(keras.backend.backend() == "torch", strict=True, reason="so it sees all rows")


@pytest.mark.parametrize("has_batch_norm", [False, pytest.param(True, marks=GATE_KEEPS_NOTHING)])
def test_backup_and_restore_onto_a_smaller_card_keeps_the_effective_batch(has_batch_norm):
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(net(gate=Gate(), stateful=has_batch_norm), keras.callbacks.BackupAndRestore("backup"), sizer(), Crash())
    model, callback = net(gate=Gate(25), stateful=has_batch_norm), sizer(None)
    assert fit(model, keras.callbacks.BackupAndRestore("backup"), callback) == pytest.approx([0.04] * 5)
    assert (callback.result.batch_size, callback.result.accumulation_steps) == ((40, 1) if has_batch_norm else (20, 2))
    assert int(keras.ops.convert_to_numpy(model.optimizer.iterations)) == 10


def test_later_fits_on_a_smaller_card_keep_the_batch_and_the_optimizers_state():
    model, typed = net(Adam(0.01), gate := Gate(), stateful=False), net(Adam(0.02), Gate(), stateful=False)
    fit(model, sizer(), epochs=1, shuffle=False)
    gate.limits = (25, 25, 10**9)
    fit(model, sizer(), epochs=1, shuffle=False)
    fit(model, sizer(), epochs=1, shuffle=False)
    fit(typed, size=40, epochs=3, shuffle=False)
    assert model.optimizer.gradient_accumulation_steps is None
    assert_same_weights(model, typed, atol=1e-5)


def test_a_saved_model_loads_whole_without_batchfit():
    model = net(Adam(schedules.CosineDecay(0.01, 40)))
    fit(model, sizer(20, effective_batch_size=40, warmup_steps=3), keras.callbacks.ModelCheckpoint("model.keras"))
    code = """
import sys; sys.modules["batchfit"] = None
import keras
optimizer = keras.saving.load_model("model.keras").optimizer
print(int(optimizer.iterations), optimizer.get_config()["learning_rate"]["config"]["initial_learning_rate"])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "10 0.02\n"


def test_a_record_in_format_1_opens_and_a_newer_one_is_refused():
    stored = ".batchfit1_b20_e40_a2_n10_f2.5_s3_w6_m1"
    record = Record(Plan(20, 40, 2, 10, 2.5, WarmUp(3, 2.5, first_update=1.5), limited_by_memory=True))
    assert (Record.parse(f"adam{stored}"), str(record)) == (record, stored)
    assert Record.parse(f"{stored}_r0.5_u1") == Record(dataclasses.replace(record.plan, users_accumulation=1), 0.5)
    with pytest.raises(batchfit.BatchFitError, match="format version 2"):
        Record.parse("adam.batchfit2_whatever")


def test_scale_learning_rate():
    sizes = {"base_batch_size": 8, "effective_batch_size": 32}
    model = net(keras.optimizers.LossScaleOptimizer(Adam(0.01)))
    assert batchfit.scale_learning_rate(model.optimizer, **sizes) == 2
    assert rate(model) == pytest.approx(0.02)
    model = net(SGD(schedules.CosineDecay(0.01, 10)))
    batchfit.scale_learning_rate(model.optimizer, **sizes)
    assert rate(model) == pytest.approx(0.04)


class Noam(schedules.LearningRateSchedule):
    def __call__(self, step):
        step = keras.ops.cast(step, "float32") + 1
        return 0.1 * keras.ops.minimum(keras.ops.rsqrt(step), step * 90**-1.5)


CURVES = {
    "the user's own": Noam,
    "a short period": lambda: schedules.ExponentialDecay(0.01, 10, 0.9),
    "restarts": lambda: schedules.CosineDecayRestarts(0.01, 70, alpha=0.5),
    "a warm-up longer than the run": lambda: schedules.CosineDecay(0.001, 9, warmup_target=0.01, warmup_steps=500),
}


@pytest.mark.filterwarnings("error::batchfit.BatchFitWarning")
@pytest.mark.parametrize("schedule", CURVES.values(), ids=CURVES)
def test_the_live_rate_is_the_users_curve_times_the_factor_and_the_summary_has_its_peak(schedule):
    live = fit(net(SGD(schedule())), callback := sizer(29), epochs=10)
    own = [2.9 * float(schedule()(keras.ops.convert_to_tensor(update * 200 / 70))) for update in range(70)]
    # A restart may come an update sooner or later.
    assert sum(now != pytest.approx(then, rel=0.05) for now, then in zip(live[5:], own[5:], strict=True)) <= 1
    assert callback.result.learning_rate == pytest.approx(max(live), rel=1e-3)


def test_a_schedule_of_the_users_goes_on_from_its_place_in_a_second_fit():
    model = net(SGD(Noam()))
    halves = fit(model, sizer(), epochs=3) + fit(model, sizer(), epochs=3)
    assert halves == pytest.approx(fit(net(SGD(Noam())), sizer(), epochs=6))


def test_the_summary_has_the_peak_of_a_scheduler_callback(capsys):
    def rising(epoch):
        print("rate for epoch", epoch)
        return 0.001 * (epoch + 1)

    live = fit(net(), keras.callbacks.LearningRateScheduler(rising), callback := sizer(warmup_steps="auto"), epochs=3)
    assert live == pytest.approx([0.004] * 5 + [0.008] * 5 + [0.012] * 5)
    assert callback.result.learning_rate == pytest.approx(0.012)
    assert capsys.readouterr().out.count("rate for epoch") == 3


def test_a_rate_that_is_replaced_late_in_the_run_is_pointed_out_and_a_plateaus_cut_is_not():
    model = net()
    late = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: model.optimizer.learning_rate.assign(0.001) if epoch == 2 else None
    )
    with pytest.warns(batchfit.BatchFitWarning, match="is 0.001 where batchfit's summary stands for 0.04"):
        fit(model, late, sizer(), epochs=4)
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=0, min_delta=100, min_lr=0.004)
    with warnings.catch_warnings(action="error", category=batchfit.BatchFitWarning):
        assert fit(net(), plateau, sizer(), epochs=5)[-1] == pytest.approx(0.016)
    assert plateau.min_lr == 0.004


@pytest.mark.parametrize("reloaded", [None, "saved.keras", "checkpoint.keras"])
def test_a_rate_that_the_user_sets_between_fits_gets_a_true_summary(reloaded):
    fit(model := net(), sizer(warmup_steps=2), keras.callbacks.ModelCheckpoint("checkpoint.keras"), epochs=1)
    model.save("saved.keras")
    model = keras.saving.load_model(reloaded) if reloaded else model
    model.optimizer.learning_rate = 0.0001
    for _ in range(2):
        assert fit(model, callback := sizer(), epochs=1) == pytest.approx([0.0001] * 5)
        assert (callback.result.lr_factor, callback.result.limited_by) == (1, "earlier_run")
        assert "learning rate: 0.0001, unchanged" in str(callback.result)
        assert "effective_batch_size" not in str(callback.result)


def test_a_rate_that_comes_back_with_the_best_weights_is_still_ours():
    saver = keras.callbacks.ModelCheckpoint("{epoch}.weights.h5", save_weights_only=True)
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=0, min_delta=100)
    fit(model := net(), sizer(), saver, plateau, epochs=3)
    model.load_weights("1.weights.h5")
    assert fit(model, sizer(100), epochs=1) == pytest.approx([0.1] * 2)


def test_a_schedule_of_the_users_that_is_sized_for_the_new_batch_keeps_its_pace():
    class Falling(schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01 * (1 - keras.ops.cast(step, "float32") / 10)

    assert fit(net(SGD(Falling())), callback := sizer()) == pytest.approx(np.linspace(0.04, 0, 11)[:-1], rel=1e-5)
    assert "sized for this batch already" in str(callback.result)


def test_looking_ahead_does_not_use_up_a_schedulers_state():
    class Halving:
        def __init__(self):
            self.last = 0.02

        def step(self, epoch, rate):
            self.last /= 2
            return self.last

    last = 0.02

    def closure(epoch, rate):
        nonlocal last
        return (last := last / 2)

    for schedule in (Halving().step, closure):
        assert fit(net(), keras.callbacks.LearningRateScheduler(schedule), sizer())[::5] == pytest.approx([0.04, 0.02])
