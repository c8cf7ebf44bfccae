"""The `score` mode: writes the log-likelihood of the targets of each row of `--input_file`."""

from meshtrain.modes.job import Job
from meshtrain.training.inference import row_files
from meshtrain.training.inference.prediction import Scorer
from meshtrain.training.model.weights import trained_variables


def main(job: Job) -> None:
    run = job.ready_run(training=False)
    row_files.check_replaces_nothing(run, job.input_file, job.output_file)
    _, variables = trained_variables(run)
    rows, examples = row_files.read(run, job.input_file, with_targets=True)
    scores = Scorer(run, examples)(variables) if rows else ()
    row_files.write(job.output_file, rows, "score", scores)
