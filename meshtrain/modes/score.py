"""The `score` mode: writes the log-likelihood of the targets of each row of `--input_file`."""

from meshtrain.modes.job import Job
from meshtrain.training.inference import row_files
from meshtrain.training.inference.scoring import Scorer
from meshtrain.training.model.weights import trained_variables


def main(job: Job) -> None:
    run = job.ready_run(training=False, with_method=False)
    row_files.check_replaces_nothing(run.folder, run.corpus.data, job.input_file, job.output_file)
    _, variables = trained_variables(run.loaded)
    rows = row_files.read(run.corpus, run.definition, job.input_file, with_targets=True)
    scores = Scorer(run.loaded, rows.examples)(variables) if rows.examples else ()
    row_files.write(job.output_file, rows.shown, scores)
