"""`longaxis.steps`: a PCA with every intermediate result."""

from longaxis._report.messages import get_translators

_, ngettext = get_translators(__name__)
