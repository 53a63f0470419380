"""Opening the reports' HTML templates, in which the user's text is always escaped."""

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

_ENVIRONMENT = Environment(loader=PackageLoader("feduq.report", "."), autoescape=True, undefined=StrictUndefined)


def template(name: str) -> Template:
    """Return the template in the file of that name."""
    return _ENVIRONMENT.get_template(name)
