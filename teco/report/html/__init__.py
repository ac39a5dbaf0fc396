"""The report as one page, with no script and nothing to fetch."""

from teco.report.html.page import bench_page, run_page

__all__ = ["bench_page", "run_page"]
