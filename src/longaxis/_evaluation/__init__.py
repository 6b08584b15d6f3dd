"""`longaxis.evaluate`: cross-validate a classifier or a regressor with and without PCA."""

from longaxis._report.messages import get_translators

_, ngettext = get_translators(__name__)
