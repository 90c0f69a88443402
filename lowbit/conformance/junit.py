"""A report as JUnit XML: a suite for each backend, and a test for each case."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from lowbit.conformance.report import FORMAT_VERSION, Report


def to_junit(report: Report) -> str:
    root = Element("testsuites", name="lowbit conformance")
    shared = {"version": FORMAT_VERSION, "seed": report.seed, "profile": report.profile, "summary": report.summary()}
    for backend, how in report.backends.items():
        suite = SubElement(root, "testsuite", name=f"{backend} ({how})")
        properties = SubElement(suite, "properties")
        for name, value in shared.items():
            SubElement(properties, "property", name=name, value=str(value))
        for outcome in report.outcomes:
            if outcome.backend != backend:
                continue
            name = f"{outcome.format} {outcome.label}".strip()
            test = SubElement(suite, "testcase", classname=f"{backend}.{outcome.op}", name=name)
            if outcome.failure:
                SubElement(test, "failure", message=outcome.failure.rule).text = report.describe(outcome, in_full=True)
            elif outcome.reason:
                SubElement(test, "skipped", message=outcome.reason)
    if not report.passed and (report.partial or report.shortfalls or not report.failures):
        # No test has failed, or some never ran, and a CI system would show either as green.
        run = SubElement(SubElement(root, "testsuite", name="run"), "testcase", classname="run", name="is complete")
        SubElement(run, "error", message=report.summary()).text = "\n".join(report.skips())
    for element in (root, *root):
        for count, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
            element.set(count, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return tostring(root, "unicode") + "\n"
