"""The help pages, one for each command."""

from rltrain.config.algorithms import ALGORITHMS

TRAIN = f"""\
rltrain trains DDPG, TD3 and related agents on Gymnasium environments with continuous actions.

  rltrain algo=td3 env=Pendulum-v1                train one run, in a new folder under outputs/
  rltrain -m algo=ddpg,td3 seed=0,1,2 jobs=2      run a sweep, and compare the results
  tensorboard --logdir outputs                    watch the learning curves

  rltrain env=motor:Motor                         train on your own environment class
  rltrain -m tune=td3 env=Pendulum-v1 jobs=2      tune hyperparameters in an Optuna study
  rltrain env=heater.yaml                         train a controller for a task file's plant

Other commands, each with its own --help (RUN is a run folder)
  rltrain resume RUN [steps=2e6]                  resume or extend a run
  rltrain eval RUN [baseline=motor:PID]           evaluate a saved policy, and a baseline
  rltrain export RUN [to=policy.c]                export a policy as ONNX or C
  rltrain report FOLDER...                        compare runs across seeds
  rltrain record RUN to=log.csv                   save a policy's episodes as a data set
  rltrain fit log.csv inputs=valve outputs=temp   fit a model of a plant to a log

Groups (each option sets several keys)
  algo=td3                the algorithm: {"|".join(ALGORITHMS)}
  env=Pendulum-v1         a Gymnasium id, module:Class, a task FILE.yaml, or none for algo=td3_bc

  preset=auto             adapts to any environment and any units; the usual default
         paper            the authors' hyperparameters; the default for MuJoCo tasks and drqv2
         task             gentle exploration; the default for a task file, except with algo=apg
         pixels_small     algo=drqv2 for small images, at a size that suits a CPU
    Pendulum-v1, InvertedPendulum-v5, Reacher-v5, algo=xqc and algo=apg have their own defaults.
    A group or key on the command line overrides the preset.

  network=default         256x256 with ReLU, as in the TD3 authors' code
          paper           400x300, as in the DDPG and TD3 papers
          small           64x64; small_normalized also normalises the observations
          steady          128x128 with layer norm and normalised observations
          auto            96x96x96 with ELU, from preset=auto; small_auto is 64x64 with ReLU
  hparams=default         the hyperparameters of the TD3 authors' code
          td3_paper       those of the TD3 paper; ddpg_paper has those of the DDPG paper
          quick           high learning rates, for tasks that take a few thousand steps
          steady          3-step returns, for small tasks that TD3 learns and then forgets
          short_horizon   gamma=0.95, for episodes of about 50 steps
          long_horizon    5-step returns, for small tasks with delayed rewards
          auto            chosen to suit the run, from preset=auto; task is from preset=task
  noise=gaussian          uncorrelated action noise, as in TD3
        ou                Ornstein-Uhlenbeck noise, as in DDPG
        pink              noise that is correlated in time, and so explores further
        bold              strong pink noise, for sparse rewards
        holding           pink noise and repeated random actions, which both decay
        auto              pink noise that decays, from preset=auto; task is from preset=task
  replay=uniform          an ordinary replay buffer; the default, except with algo=td7
         lap              loss-adjusted prioritised replay, as in TD7
         her              hindsight experience replay, for goal environments

Common keys, with their defaults (--cfg job prints all keys, and docs/keys.md explains them)
  steps=N                     environment steps in all; the default depends on the preset
  seed=0                      the seed of the weights, the noise and the training episodes
  out=FOLDER                  the run folder; repeating a command with the same out= resumes it
  jobs=1                      how many runs of a sweep train at once
  device=auto                 auto, cpu, cuda, cuda:N or mps
  precision=auto              auto (which is fp32), fp32 or bf16
  env.num_envs=1              how many environments step together; a task file may have 16
  env.history=0               past steps that the policy sees, for delays and unmeasured speeds
  eval.every=auto             steps between evaluations; auto is usually 5,000
  eval.episodes=10            episodes in an evaluation; 0 turns evaluation off

Examples of other keys
  hparams.gamma=0.98  hparams.actor_lr=1e-4  'network.hidden=[64,64]'  network.normalize_obs=true
  env.kwargs.NAME=VALUE  env.max_episode_steps=500  env.pixels=84  stop_at_return=200
  eval.baseline=motor:PID  data.path=log.csv  init_from=RUN  algo._target_=mine.MyTD3
  'log.to=[wandb,mlflow]'  'callbacks=[mine.Watcher]'  'out=runs/${{algo.name}}_${{seed}}'
  +tag=ablation (the + adds a key of your own)

Options
  -m, --multirun          run a sweep over comma-separated values
  --cfg job               print the keys that apply and their values, without training
  --config-dir FOLDER     look for YAML files in this folder first
  --config-name FILE      start from this file, such as a run's config.yaml
  --version               print rltrain's version

Exit codes: 0 done, 1 the run failed, 2 bad input, 3 the controller fails its control task,
128+N stopped by signal N."""

RESUME = """\
rltrain resume RUN [key=value ...]

Resumes the run in the folder RUN from its checkpoint. This imports the run's environment module.

  rltrain resume outputs/hopper                   train for the remaining steps
  rltrain resume outputs/hopper steps=2e6         extend a finished run
  rltrain resume outputs/hopper device=cpu hparams.actor_lr=1e-4

The keys are the training keys (see rltrain --help), and their defaults are in RUN/config.yaml.
rltrain prints each key that you change. It refuses out=, jobs= and the keys that cannot change
during a run, such as network.hidden."""

EVAL = """\
rltrain eval RUN|SWEEP [key=value ...]

Evaluates a saved policy without exploration noise. This imports the run's environment module.

  rltrain eval RUN baseline=motor:PID             compare with your controller on the same episodes
  rltrain eval RUN baseline=OTHER_RUN             compare with another run's policy
  rltrain eval RUN trace=true to=FOLDER           write eval.html, episodes.csv and trace.csv
  rltrain eval RUN env.kwargs.g=8,10,12 jobs=2    evaluate over a grid of conditions
  rltrain eval SWEEP                              evaluate every run, and write a new report

Keys, with their defaults (a sweep takes only episodes, seed and jobs)
  policy=latest         latest, best, the step of a kept policy, or a control task's pid or lqg
  episodes=100          the number of episodes
  seed=1000             episode i is reset with seed + i
  baseline=null         a controller to compare with: module:name, a run folder, pid or lqg.
                        A control task is compared with pid by default
  baseline.NAME=VALUE   an argument for the baseline's class, such as baseline.kp=3
  to=null               a folder for eval.html, episodes.csv, plots and a control task's review.csv
  trace=false           also write every step to trace.csv, in the to= folder or else in RUN/eval
  video=false           save the first episode beside the policy, as RUN/policy.mp4 or RUN/best.mp4
  render=false          show the episodes in the environment's own window
  jobs=1                the number of processes that share the episodes

Keys whose defaults are the run's own
  env=ID                evaluate on another environment
  env.KEY=VALUE         change a key of the environment; several values, as in a,b,c, make a grid
  eval.max_steps=N      the step limit for episodes that have no time limit

The exit code is 3 if the controller fails its control task."""

EXPORT = """\
rltrain export RUN [key=value ...]

Exports a policy as ONNX or C, and checks the export against the policy. The export takes raw
observations and gives actions in the environment's units. ONNX needs the export extra.

  rltrain export RUN                              write RUN/policy.onnx
  rltrain export RUN policy=best to=motor.c       write motor.c and motor.h
  rltrain export RUN policy=pid to=pid.c          write only a control task's tuned PID

Keys, with their defaults
  policy=latest            latest, best, the step of a kept policy, or a control task's pid or lqg
  to=null                  a file that ends in .onnx or .c; null is an .onnx file beside the policy
  wrappers_applied=false   wrappers are not exported, so a run whose wrappers change observations
                           or actions is refused; true says that you will apply them yourself
  allow_failing=false      true exports a controller even if it fails its control task"""

REPORT = """\
rltrain report FOLDER... [key=value ...]

Compares the runs in these folders. Runs that differ only in their seed count as one setting. The
command prints a table, and writes report.html, figures, CSV files and a LaTeX table.

  rltrain report outputs/sweep
  rltrain report outputs/old outputs/new to=paper x=time 'labels={td3:Ours}' ylabel=Return
  rltrain report outputs/sweep zoo/logs           include Stable-Baselines3's evaluations.npz files

Keys, with their defaults
  to=null              the folder to write to; null is the first FOLDER
  metric=eval/return   the TensorBoard tag to compare
  better=null          higher or lower: which values win; null ranks only returns and success rates
  at=null              the step at which to compare the runs; null is the end of each run
  x=null               the x axis, steps or time; null is both in HTML and PNG, and steps elsewhere
  smooth=1             draw each point as the mean of the last N points
  labels=null          new names for the settings, as in 'labels={td3:Ours}'
  ylabel=null          the label of the y axis; null names the metric
  reference=null       a YAML file with lines such as `Pendulum-v1: [-1200, -150]`, the scores that
                       count as 0 and 1; adds aggregates of normalised scores over environments"""

RECORD = """\
rltrain record RUN|module:name to=PATH [key=value ...]

Runs a saved policy or your own controller, and writes its episodes as a data set for data.path=.

  rltrain record motor:PID env=motor:Motor noise=0.1 to=pid.csv    write a CSV file
  rltrain record outputs/pendulum to=data/pendulum-v0              write a Minari data set

Keys, with their defaults
  to=PATH         a new .csv file, .parquet file or Minari folder (required)
  policy=latest   latest, best, the step of a kept policy, or a control task's pid or lqg
  episodes=100    the number of episodes
  seed=5000       episode i is reset with seed + i
  noise=0         the standard deviation of Gaussian action noise, for actions scaled to [-1, 1]

Keys whose defaults are the run's own
  env=ID             the environment (required with module:name)
  env.KEY=VALUE      change a key of the environment
  eval.max_steps=N   the step limit for episodes that have no time limit"""

FIT = """\
rltrain fit LOG... inputs=NAMES outputs=NAMES [key=value ...]

Fits a model of a plant to logs of its inputs and outputs, and writes a task file for that model.
A log is a table, such as a CSV, Parquet or Excel file. This command needs the data extra.

  rltrain fit log.csv 'inputs=[valve]' 'outputs=[temp]' to=oven    write the folder oven
  rltrain env=oven/task.yaml                                       train a controller on the model

Keys, with their defaults
  inputs=NAMES    the columns of the plant's inputs: one name, or a list such as [a,b] (required)
  outputs=NAMES   the columns of the plant's outputs (required)
  to=model        the folder to write to
  dt=null         the model's sample time: a multiple of the log's, or the time between rows if the
                  log has no time column; null is the log's sample time, or else 1
  test=null       a further log, which is used only to validate the model
  seed=0          the seed of the fit's random choices

Keys for reading the logs
  data.time=null         the time column, or none; null detects the column
  data.episode=null      the column that marks a new segment; null detects the column
  data.terminated=null   a column that marks a segment's last row; null detects the column
  data.truncated=null    the same, for a segment that a time limit ended
  data.missing=[]        values that stand for a missing reading, such as -9999
  data.encoding=null     the text encoding; null reads UTF-8, UTF-16 and Windows-1252"""

PAGES = {
    "train": TRAIN,
    "resume": RESUME,
    "eval": EVAL,
    "export": EXPORT,
    "report": REPORT,
    "record": RECORD,
    "fit": FIT,
}
