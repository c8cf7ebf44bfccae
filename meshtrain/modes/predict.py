"""The `predict` mode: writes a prediction for each row of `--input_file`."""

from meshtrain.modes.job import Job
from meshtrain.training.inference import row_files
from meshtrain.training.inference.prediction import predictions
from meshtrain.training.model.weights import trained_variables


def main(job: Job) -> None:
    run = job.ready_run(training=False)
    row_files.check_replaces_nothing(run, job.input_file, job.output_file)
    _, variables = trained_variables(run)
    rows, prompts = row_files.read(run, job.input_file, with_targets=False)
    row_files.write(job.output_file, rows, "prediction", predictions(run, variables, rows, prompts))
