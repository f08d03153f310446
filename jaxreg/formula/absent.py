"""What to say of other packages' features, for which the nearest spelling would mislead."""

RANDOM_EFFECTS = (
    "There are no random effects or mixed models. clusters='g' makes the errors allow for "
    "dependence within groups, and in a linear model y ~ x | g gives each group an intercept."
)
INSTRUMENTS = (
    "There are no instrumental variables. Two stages fitted by hand have the wrong standard errors."
)
PARTS = f"It can have one part after |, of fixed effects. {INSTRUMENTS} For 'or', write I(a | b)."
EFFECTS = (
    "Only formula.linear absorbs effects after |. For a binary response, use formula.conditional "
    "with groups='g' in their place. For a few large groups, add C(g). "
    f"{INSTRUMENTS} For 'or', write I(a | b)."
)
_STRATA = (
    "For matched sets, use formula.conditional, and name their column in its groups option. "
    "C(stratum) is no substitute: in small sets it inflates the odds ratios. A survey's strata are "
    "not allowed for, beyond sampling_weights."
)
_CLUSTERS = "For cluster-robust errors, name the groups' column in the clusters option."
_SERIAL = (
    "No covariance allows for serial or spatial correlation, and HC0 to HC3 do not. With many "
    "independent series, name each row's series in the clusters option."
)

FUNCTIONS = {
    **dict.fromkeys(("factor", "as.factor"), "Mark a factor with C()."),
    "i": "Mark a factor with C(), and write fixest's i(g, x) as C(g):x.",
    "relevel": "Choose a reference level with the reference option.",
    "cbind": "cbind(successes, failures) can only be the whole response.",
    "ns": (
        "cr() is a natural cubic spline too, but its df counts the intercept and it places knots "
        "differently, so its fit is that of R's ns() only if both are given the same knots."
    ),
    **dict.fromkeys(
        ("s", "te"), "There are no penalised smooths. bs() and cr() are fixed splines."
    ),
    "strata": _STRATA,
    "cluster": _CLUSTERS,
    "Surv": "There are no survival models.",
}
OPTIONS = {
    **dict.fromkeys(("random", "re_formula", "vc_formula"), RANDOM_EFFECTS),
    **dict.fromkeys(("instrument", "instruments", "iv"), INSTRUMENTS),
    "strata": _STRATA,
    "groups": f"{_CLUSTERS} Only formula.conditional takes groups. There are no random effects.",
    "family": "Use formula.linear, formula.poisson, formula.ordinal or formula.logistic.",
    "exposure": "Give its logarithm as the offset, as in offset='log(years)'.",
    "link": "Only formula.logistic has a choice of link.",
    **dict.fromkeys(("cov_type", "vcov"), "The option is cov."),
}
COVARIANCES = dict.fromkeys(
    ("hac", "hacpanel", "hacgroupsum", "nw", "neweywest", "dk", "driscollkraay", "conley"), _SERIAL
)
"""By their letters, in lower case."""
