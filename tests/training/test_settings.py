"""No setting is accepted and ignored: each has a known effect here, or names its own test."""

import ast
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from helpers import PIXELS, ROOT, outcome, toy, train

from rltrain.config.parse import keys
from rltrain.config.schema import Settings

SHORT = ("steps=52", "graphs=false", "eval.episodes=1")  # Compiling takes longer than 12 updates.
TD7 = "algo=td7 algo.embedding=8 algo.target_every=10"
LOG = "algo=td3_bc data.path=log.csv data.time=none steps=5"

# Each of these changes the trained weights of the run that it stands under.
CHANGE_TRAINING = {
    "": """algo=ddpg algo.critics=1 algo.policy_delay=3 algo.target_noise=0.4 seed=1 steps=53
        algo.target_noise_clip=0.01 env.kwargs={scale:2} env.max_episode_steps=7 env.num_envs=2
        env.wrappers=[gymnasium.wrappers.TimeAwareObservation] env.action_low=-0.5 precision=bf16
        env.action_high=0.5 network.hidden=[16,17] network.activation=elu network.layer_norm=true
        network.normalize_obs=true network.actor={_target_:toy_networks.Actor} hparams.gamma=0.5
        network.critic={_target_:toy_networks.Critic} hparams.tau=0.5 hparams.batch_size=17
        hparams.buffer_size=30 hparams.actor_lr=0.01 hparams.critic_lr=0.01 hparams.n_step=2
        hparams.actor_weight_decay=0.1 hparams.critic_weight_decay=0.1 hparams.warmup_steps=41
        hparams.update_every=2 hparams.updates_per_step=2 noise=pink noise.sigma=0.3
        stop_at_return=-99 network.critic_layer_norm=true
        env.train_kwargs={scale:2} env.train_wrappers=[{_target_:toy_envs.Louder,by:2}]
        env.history=1 hparams.reward_scale=3 hparams.reward_scale=auto hparams.smoothness=1
        hparams.recency=1 hparams.min_q=after_termination hparams.tanh_penalty=1
        hparams.cloning=1 hparams.critic_warmup=9 env.action_repeat=2
        hparams.lr_schedule=linear hparams.max_grad_norm=0.001 env=Pendulum-v1""",
    "noise=ou noise.final_sigma=0 noise.decay_steps=50": """noise.theta=0.5 noise.dt=0.1
        noise.final_sigma=0.5 noise.decay_steps=20""",
    "hparams.lr_schedule=linear": "hparams.final_lr_share=0.5",
    "replay=lap env.kwargs.scale=30": "replay.alpha=0.9 replay=uniform",
    f"{toy('Reach')} replay=her": "replay.goals=2",
    "algo=sac": """algo.initial_alpha=0.1 algo.target_entropy=0 algo.critics=1 hparams.smoothness=1
        algo.policy_delay=2 hparams.min_q=after_termination""",
    "algo=xqc steps=50": "algo.critic_width=9 algo.atoms=11 algo.critics=1 network.activation=elu",
    "algo._target_=own_agents.Scaled": "algo.kwargs={weight:3} algo._target_=null",
    f"{' '.join(PIXELS)} {toy('Dot')} steps=50": """algo.channels=3
        algo.strides=[2] algo.trunk=5 algo.padding=0 algo.noise_clip=0.01
        hparams.min_q=after_termination
        env.frames=2 hparams.smoothness=1 hparams.n_step=1 noise.sigma=0.01""",
    TD7: """algo.embedding=9 algo.encoder_lr=0.01 algo.critic_activation=relu algo.target_every=7
        hparams.critic_lr=0.01 hparams.min_q=after_termination
        hparams.reward_scale=3 hparams.smoothness=1 hparams.lr_schedule=cosine
        hparams.max_grad_norm=0.001 network.critic_layer_norm=true""",
    f"{TD7} algo.checkpoint_after=15 steps=90": """algo.policy_checkpoints=false
        algo.checkpoint_episodes=1""",
    LOG: """data.observation=other data.action=other data.reward=other data.episode=stint
        data.terminated=mark data.truncated=mark data.time=moment data.next_observation=other""",
}
# Each of these leaves the weights as they are, and changes exactly the parts that it stands under.
CHANGE_REPORTS = {
    ("scores", "curves"): "eval.every=51 eval.episodes=2 eval.seed=1 eval.max_steps=6",
    ("curves",): "log.every=26",
    (): "checkpoint.every=7 log.label=mine log.preset=mine own={tag:mine}",
}
# These choose a path with a test of its own, which is named here.
TESTED_BY = {
    "algo.alpha": "test_an_offline_actors_loss_has_no_units",
    "algo.checkpoint_after": "test_a_negative_best_is_lowered_too",
    "algo.checkpoint_reset": "test_later_the_worst_of_several_decides_against_a_lowered_best",
    "backend": "test_a_resume_with_other_torch_threads_says_that_it_may_not_be_exact",
    "callbacks": "test_a_callback_finishes_a_run_which_goes_on_without_it",
    "checkpoint.keep_policies": "test_the_policy_of_each_evaluation_can_be_kept_and_picked",
    "checkpoint.replay_episode": (
        "test_an_episode_that_cannot_be_replayed_is_replaced_and_that_is_said"
    ),
    "data.encoding": "test_encodings",
    "data.missing": "test_a_missing_reading_is_a_gap_that_is_counted",
    "data.past_actions": "test_the_past_actions_of_a_log_without_noise_are_hidden",
    "data.path": "test_a_faulty_table_leaves_no_run_behind",
    "data.share": "test_demonstrations_fill_their_share_of_each_batch",
    "device": "test_a_requested_device_is_never_replaced",
    "env.critic_only": "test_critics_that_see_more_teach_a_policy_that_does_not_know_of_it",
    "env.disturbances": "test_a_reactor_that_ignites_is_solved_as_scipy_solves_it",
    "env.dt": "test_a_reactor_that_ignites_is_solved_as_scipy_solves_it",
    "env.duration": "test_a_reactor_that_ignites_is_solved_as_scipy_solves_it",
    "env.inputs": "test_the_review_of_a_linear_loop_agrees_with_python_control",
    "env.keep_info": "test_kept_info_is_summed_as_the_rewards_are",
    "env.max_step": "test_max_step_finds_an_event_that_is_too_short_to_be_seen",
    "env.on_error": "test_failed_episodes_are_skipped_and_counted",
    "env.output": "test_an_output_function_and_a_rate_limit_apply",
    "env.outputs": "test_its_task_file_trains_a_controller_for_the_true_plant",
    "env.parameters": "test_an_fmu_moves_as_its_equations_do_and_its_crash_is_a_message",
    "env.pixels": "test_a_rendered_plant_keeps_each_frame_once_and_its_baseline_sees_its_state",
    "env.plant": "test_every_form_of_a_lag_with_dead_time_has_the_textbooks_step_response",
    "env.spread": "test_an_episode_follows_from_its_seed_and_only_training_varies_the_loop",
    "env.states": "test_a_reactor_that_ignites_is_solved_as_scipy_solves_it",
    "env.subprocess": "test_a_dead_process_is_replaced_and_too_many_failures_stop_the_run",
    "env.success": "test_success_counts_at_the_last_step_or_at_any",
    "eval.baseline": "test_a_baseline_in_training_is_scored_once_and_changes_nothing",
    "eval.interim_steps": "test_only_the_evaluations_before_the_last_are_shortened",
    "eval.video": "test_videos",
    "graphs": "test_a_variant_is_compiled_and_follows_its_eager_self",
    "init_from": "test_init_from_starts_where_the_other_run_ended",
    "jobs": "test_an_interrupted_sweep_resumes_and_takes_new_values",
    "log.notes": "test_a_resumed_run_goes_on_as_one_run_in_both_trackers",
    "log.to": "test_a_resumed_run_goes_on_as_one_run_in_both_trackers",
    "out": "test_repeating_a_finished_command_does_nothing_and_other_settings_are_refused",
    "threads": "test_threads_apply_during_the_run_only",
}
GROUPS = {"algo": "algo.name", "noise": "noise.name", "replay": "replay.name", "env": "env.id"}


def result(folder, *overrides):
    train(folder, *SHORT, *overrides)
    weights, (scores, _, _), curves = outcome(folder)
    return {"weights": weights, "scores": scores, "curves": curves}


def write_log():
    """Its last four columns have no role until a setting names them."""
    rng = np.random.default_rng(0)
    t = np.arange(200)
    columns = {
        "observation": rng.uniform(-1, 1, 200),
        "action": rng.uniform(-1, 1, 200),
        "reward": rng.uniform(-1, 0, 200),
        "other": rng.uniform(-1, 1, 200),
        "stint": t // 20,
        "mark": t % 25 == 24,
        "moment": t + 50 * (t // 40),
    }
    table = np.column_stack(list(columns.values()))
    np.savetxt("log.csv", table, "%g", ",", header=",".join(columns), comments="")


@pytest.mark.parametrize("base", CHANGE_TRAINING)
def test_a_setting_of_training_changes_the_weights(base):
    write_log()
    unchanged = result("base", *base.split())
    for i, change in enumerate(CHANGE_TRAINING[base].split()):
        assert result(f"run{i}", *base.split(), change)["weights"] != unchanged["weights"], change


def test_a_setting_of_the_reports_changes_only_its_own_part():
    base = (toy("Endless"), "eval.max_steps=5")
    unchanged = result("base", *base)
    for parts, changes in CHANGE_REPORTS.items():
        for change in changes.split():
            changed = result(change, *base, change)
            assert tuple(part for part in changed if changed[part] != unchanged[part]) == parts


@cache
def source_of_each_test():
    sources = {}
    for file in Path(ROOT, "tests").glob("*/test_*.py"):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.FunctionDef):
                sources[node.name] = ast.unparse(node)
    return sources


@pytest.mark.parametrize(("key", "test"), TESTED_BY.items())
def test_the_test_that_is_named_for_a_setting_exists_and_sets_it(key, test):
    """A task's keys are given without their section, as in its file."""
    assert test in source_of_each_test(), f"Name the test of {key} in TESTED_BY."
    name = key.rpartition(".")[2]
    assert re.search(rf"\b{name}'?[=:.]", source_of_each_test()[test])


def test_the_record_of_auto_cannot_be_set(cli):
    refused = cli("auto=[steps]")
    assert refused.code == 2 and "KEY=auto" in refused.err


def test_a_last_share_of_the_rates_needs_a_schedule(cli):
    refused = cli("preset=paper", "hparams.final_lr_share=0.1")
    assert refused.code == 2 and "lr_schedule=constant" in refused.err


def test_no_setting_is_left_untested():
    changes = " ".join([*CHANGE_TRAINING.values(), *CHANGE_REPORTS.values()]).split()
    changed = {change.partition("=")[0] for change in changes}
    tested = {GROUPS.get(key, key) for key in changed} | TESTED_BY.keys() | {"auto"}
    assert tested == dict(keys(Settings)).keys()
