"""Short ways into the flow: sources, tables of made-up answers, and whole jobs."""

from prefill_pool.data.answers import Answer, AnsweredRow
from prefill_pool.data.rows import Row
from prefill_pool.data.sinks.table_file import TableFile
from prefill_pool.data.sinks.table_layout import TableLayout
from prefill_pool.data.sources.find import SourceOptions, Sources
from prefill_pool.jobs.ask import Ask
from prefill_pool.jobs.backends import backend_for
from prefill_pool.storage.bucket_output import path_or_url


def find(names, media_column=None, pages=None, encoding=None):
    return Sources(names, SourceOptions(media_column, pages, encoding))


def pictured(url):
    """The media of a question's body."""
    return [Row(url, url, url)]


def write_table(path, sources, questions, answers_about):
    layout = TableLayout(sources, questions, wide=False, scores=False, keeps_bytes=path.suffix == ".parquet")
    TableFile(path).write(layout, (AnsweredRow(row, answers_about(row)) for row in sources))
    return path


def answer_of(question, response, name="f"):
    response = {"prefill_pool": {"items": []}} | response
    return Answer.of(Row(name, name, ""), question, {"error": None, "response": {"body": response}})


def ask_here(source, questions, output, limit=None, on_progress=None, sink=None, **options):
    """On a pool of its own, with the settings of the environment."""
    with backend_for({}) as open_backend:
        job = Ask([source], questions, output and path_or_url(output), **options)
        return job.run(open_backend, limit, on_progress, sink).progress
