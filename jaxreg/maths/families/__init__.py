"""Each model as a small description on logits, which is all that the other layers know of it."""

from jaxreg.maths.families.bernoulli import Bernoulli
from jaxreg.maths.families.binomial import Binomial
from jaxreg.maths.families.categorical import Categorical
from jaxreg.maths.families.cloglog import Cloglog
from jaxreg.maths.families.conditional import Conditional
from jaxreg.maths.families.custom import Custom
from jaxreg.maths.families.family import Family, OneLogit
from jaxreg.maths.families.gaussian import Gaussian
from jaxreg.maths.families.grouped import Grouped
from jaxreg.maths.families.ordinal import Ordinal
from jaxreg.maths.families.poisson import Poisson
from jaxreg.maths.families.probit import Probit

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Cloglog",
    "Conditional",
    "Custom",
    "Family",
    "Gaussian",
    "Grouped",
    "OneLogit",
    "Ordinal",
    "Poisson",
    "Probit",
]
