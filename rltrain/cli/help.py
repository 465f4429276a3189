"""The help pages, one for each command."""

from rltrain.config.algorithms import ALGORITHMS

TRAIN = f"""\
rltrain trains controllers on Gymnasium environments with continuous actions.

  rltrain algo=td3 env=Pendulum-v1                train
  rltrain env=motor:Motor                         train on your own class, with no tuning
  rltrain env=heater.yaml                         train on a control task, from a tuned PID or LQG
  rltrain fit log.csv inputs=valve outputs=temp   make a task's plant from a log
  rltrain -m algo=ddpg,td3 seed=0,1,2 jobs=2      sweep, and compare the results
  rltrain -m tune=td3 env=Pendulum-v1 jobs=2      tune with Optuna
  rltrain resume RUN [steps=2e6]                  continue or extend a run
  rltrain eval RUN [baseline=motor:PID]           score a saved policy, beside your controller
  rltrain export RUN [to=policy.c]                write it as ONNX or as C
  rltrain record RUN to=log.csv                   write a log of it, or of your controller
  rltrain report FOLDER...                        compare runs across seeds

Groups
  algo={"|".join(ALGORITHMS)}
  env=ID, module:Class or FILE.yaml, or none with algo=td3_bc
  network=default|small|paper   hparams=default|quick|td3_paper|ddpg_paper
  noise=gaussian|ou|pink        replay=uniform|lap|her
  preset=auto                   one setting for every task, in any units: the default
  preset=paper                  the authors' settings: the default for MuJoCo tasks
  preset=task                   the default for a task file, with any algorithm but apg
  preset=pixels_small           algo=drqv2 at a size for a CPU

Some keys
  steps=1e6  seed=0  out=FOLDER  device=auto|cpu|cuda|cuda:N|mps  precision=auto|fp32|bf16
  'network.hidden=[64,64]'  network.normalize_obs=true  hparams.gamma=0.98
  env.kwargs.NAME=VALUE  env.num_envs=4  eval.every=5000  stop_at_return=200
  env.history=4, for delays and unmeasured speeds  env.max_episode_steps=500
  eval.baseline=motor:PID  data.path=log.csv  init_from=RUN  env.pixels=84
  algo._target_=mine.MyTD3  'log.to=[wandb,mlflow]'  'callbacks=[mine.Watcher]'
  +tag=ablation, a key of your own  'out=runs/${{algo.name}}_${{seed}}'

Options
  -m, --multirun          sweep over comma-separated values
  --cfg job               print the keys that apply, without training
  --config-dir FOLDER     look for YAML files there first
  --config-name FILE      start from this file, such as a run's config.yaml

Each command has its own --help. Repeating a command with the same out= continues it.
Exit codes: 0 done, 1 the run failed, 2 bad input, 3 the controller fails its task,
128+N stopped by signal N."""

RESUME = """\
rltrain resume RUN [key=value ...]

Continues a run from its checkpoint. It imports the run's environment module.

  rltrain resume outputs/hopper                   go on to the end
  rltrain resume outputs/hopper steps=2e6         extend a finished run
  rltrain resume outputs/hopper device=cpu hparams.actor_lr=1e-4

Changes are printed. Those that cannot apply, such as network.hidden, are refused."""

EVAL = """\
rltrain eval RUN [policy=latest|best|STEP] [episodes=100] [seed=1000] [env.KEY=VALUE] [...]

Scores a saved policy without noise. It imports the run's environment module.

  rltrain eval RUN baseline=motor:PID             beside your controller, on the same episodes
  rltrain eval RUN baseline=OTHER_RUN             beside another run's policy
  rltrain eval RUN baseline=mine:PI baseline.kp=3 with arguments for your class
  rltrain eval RUN trace=true to=FOLDER           writes episodes.csv, trace.csv and eval.html
  rltrain eval RUN env.kwargs.g=8,10,12 jobs=2    over a grid of other conditions
  rltrain eval SWEEP                              every run on fresh episodes, and a new report
  rltrain eval RUN episodes=1 render=true         in the environment's own window
  rltrain eval RUN policy=best video=true         also writes RUN/best.mp4

Episode i is reset with seed + i. eval.max_steps caps episodes that have no time limit.
A control task is compared with its tuned PID, or with baseline=lqg, and to=FOLDER adds review.csv.
The exit code is 3 if the controller fails its task."""

EXPORT = """\
rltrain export RUN [policy=latest|best|STEP] [to=FILE]

Writes the policy, from raw observations to actions in the environment's units, and checks what it
wrote. ONNX needs the export extra, and C needs nothing.

  rltrain export RUN                              writes RUN/policy.onnx
  rltrain export RUN policy=best to=motor.c       writes motor.c and motor.h
  rltrain export RUN policy=pid to=pid.c          a control task's tuned PID alone, or its lqg
  rltrain export RUN allow_failing=true           also a controller that fails its task

Wrappers are not exported. If they change observations or actions, apply them yourself and add
wrappers_applied=true."""

REPORT = """\
rltrain report FOLDER... [to=FOLDER] [metric=TAG] [better=higher|lower] [x=steps|time] [...]

Groups the runs in these folders by everything but the seed and compares the groups. Prints a
table, and writes report.html, figures, CSV files and LaTeX, by default to the first folder.

  rltrain report outputs/sweep
  rltrain report outputs/old outputs/new to=paper x=time 'labels={td3:Ours}' ylabel=Return
  rltrain report outputs/sweep at=50000 smooth=3    the score at that step, and smoother curves
  rltrain report outputs/sweep reference=ends.yaml  adds aggregates of normalised scores
  rltrain report outputs/sweep zoo/logs             with Stable-Baselines3's evaluations.npz"""

RECORD = """\
rltrain record RUN|module:name to=PATH [env=ID] [episodes=100] [noise=0] [seed=5000] [policy=latest]

Plays a run's policy or your controller, and writes a data set that data.path= can read.

  rltrain record motor:PID env=motor:Motor noise=0.1 to=pid.csv    or pid.parquet
  rltrain record outputs/pendulum to=data/pendulum-v0              a Minari data set

noise is the standard deviation of Gaussian noise on actions that are scaled to [-1, 1]."""

FIT = """\
rltrain fit LOG... 'inputs=[NAME,...]' 'outputs=[NAME,...]' [to=model] [dt=TIME] [test=LOG] [seed=0]

Fits a model of the plant to tables that data.path can read. It needs the data extra.

  rltrain fit log.csv 'inputs=[valve]' 'outputs=[temp]' to=oven    writes the folder oven
  rltrain env=oven/task.yaml                                       trains a controller on it

dt is the time of a row, or a multiple of it if the log has a clock. test names a log that is only
simulated. data.time, data.episode, data.missing and data.encoding say how to read them."""

PAGES = {
    "train": TRAIN,
    "resume": RESUME,
    "eval": EVAL,
    "export": EXPORT,
    "report": REPORT,
    "record": RECORD,
    "fit": FIT,
}
