"""What the command gives a mode to work on."""

import dataclasses
from collections.abc import Callable, Sequence

import jax

from meshtrain.training import hosts
from meshtrain.training.run.experiment import Experiment
from meshtrain.training.run.run import Run
from meshtrain.training.run.solving import solved_run


@dataclasses.dataclass(frozen=True)
class Job:
    """An experiment, its devices, and the flags that belong to a mode.

    Args:
        config_text: The gin text that makes the experiment again.
        starts_over: Whether to act as if the run's folder were empty.
        setting_flags: The flags that gave the settings, with which to make a like command.
        changes_since: Describes how the settings differ from a saved config's text: all of them,
            or only those that the user has set.
    """

    experiment: Experiment
    config_text: str
    devices: Sequence[jax.Device]
    starts_over: bool = False
    input_file: str = ""
    output_file: str | None = None
    export_dir: str | None = None
    output_dir: str = ""
    setting_flags: Sequence[str] = ()
    changes_since: Callable[[str, bool], str] = lambda saved_text, only_the_users: ""

    def ready_run(self, training: bool, with_method: bool = True) -> Run:
        """The run on its devices, with any `'auto'` solved. Every host must see the same one."""
        experiment = self.experiment if with_method else self.experiment.model_alone
        experiment = dataclasses.replace(experiment, trains=training)
        run = solved_run(experiment, training, self.devices, self.starts_over)
        steps = {"steps": run.checkpoints.steps}
        hosts.agree("the run folders that they see, which must be one", steps)
        return run
