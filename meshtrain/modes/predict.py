"""The `predict` mode: writes a prediction for each row of `--input_file`."""

from meshtrain.modes.job import Job
from meshtrain.training.inference import row_files
from meshtrain.training.inference.prediction import predictions
from meshtrain.training.model.weights import trained_variables


def main(job: Job) -> None:
    run = job.ready_run(training=False, with_method=False)
    row_files.check_replaces_nothing(run.folder, run.corpus.data, job.input_file, job.output_file)
    _, variables = trained_variables(run.loaded)
    rows = row_files.read(run.corpus, run.definition, job.input_file, with_targets=False)
    results = predictions(run.loaded, variables, rows.records, rows.examples)
    row_files.write(job.output_file, rows.shown, ({"prediction": x} for x in results))
