"""The BUGS examples, and the models of ecology and meta-analysis, for JAGS. It is given starts where it needs them."""

import numpy as np

from benchmarks.speed.models.for_jags import Program


def _program(code, *modules, **more):
    return Program(f"model {{ {code} }}", modules=modules, **more)


def _sd(name, vagueness=1e-3):
    return f"tau_{name} ~ dgamma({vagueness}, {vagueness}); {name} <- 1 / sqrt(tau_{name})"


air = _program("""
    for (k in 1:2) { theta[k] ~ dnorm(0, 1e-3) }
    for (j in 1:dim.y) {
        exposure[j] ~ dnorm(alpha + beta * Z[j], 1 / sigma2)
        y[j] ~ dbin(ilogit(theta[1] + theta[2] * (exposure[j] - mean(exposure))), n[j])
    }""")

asia = _program("""
    smoker ~ dbern(p_smoking[2])
    cancer ~ dbern(p_lung_cancer[smoker + 1, 2])
    bronchitis ~ dbern(p_bronchitis[smoker + 1, 2])
    tuberculosis ~ dbern(p_tuberculosis[asia + 1, 2])
    shadow <- max(cancer, tuberculosis)
    xray ~ dbern(p_xray[shadow + 1, 2])
    dyspnoea ~ dbern(p_dyspnoea[shadow + 1, bronchitis + 1, 2])""")

beetles = _program("""
    a ~ dnorm(0, 1e-3); b ~ dnorm(0, 1e-3)
    for (i in 1:dim.r) { r[i] ~ dbin(ilogit(a + b * (x[i] - mean(x))), n[i]) }""")

biops = _program(
    """
    p ~ ddirch(rep(1, 4))
    for (k in 1:4) { reading[k, 1:4] ~ ddirch(prior[k, ]) }
    for (i in 1:dim.nbiops) {
        grade[i] ~ dcat(p)
        biopsies[i, ] ~ dmulti(reading[grade[i], ], nbiops[i])
    }""",
    starts=lambda d: {"grade": np.full(len(d["nbiops"]), 4)},
)

birats = _program(f"""
    {_sd("sigma")}
    for (k in 1:2) {{
        mu[k] ~ dnorm(0, 1e-5); {_sd("spread[k]")}
        for (i in 1:dim.Y[1]) {{ lines[i, k] ~ dnorm(mu[k], tau_spread[k]) }}
    }}
    for (i in 1:dim.Y[1]) {{ for (j in 1:dim.x) {{
        Y[i, j] ~ dnorm(lines[i, 1] + lines[i, 2] * (x[j] - mean(x)), tau_sigma)
    }} }}""")

bones = _program(
    """
    for (i in 1:dim.grade[1]) {
        age[i] ~ dnorm(0, 1e-3)
        for (j in 1:dim.ncat) {
            past[i, j, 1] <- 1
            past[i, j, ncat[j] + 1] <- 0
            for (k in 2:ncat[j]) { past[i, j, k] <- ilogit(delta[j] * (age[i] - gamma[j, k - 1])) }
            for (k in 1:ncat[j]) { p[i, j, k] <- past[i, j, k] - past[i, j, k + 1] }
            grade[i, j] ~ dcat(p[i, j, 1:ncat[j]])
        }
    }""",
    recoded=lambda d: {"grade": d["grade"] + 1},
    starts=lambda d: {"age": np.linspace(0.5, 17, len(d["grade"]))},
)

cervix = _program("""
    q ~ dunif(0, 1); a ~ dnorm(0, 1e-5); b ~ dnorm(0, 1e-5)
    for (j in 1:2) { for (k in 1:2) { phi[j, k] ~ dunif(0, 1) } }
    for (i in 1:dim.d) {
        x[i] ~ dbern(q)
        d[i] ~ dbern(ilogit(a + b * x[i]))
        w[i] ~ dbern(phi[x[i] + 1, d[i] + 1])
    }""")

dyes = _program(
    f"""
    mu ~ dnorm(0, 1e-10); {_sd("between")}; {_sd("within")}
    for (i in 1:dim.y[1]) {{
        batch[i] ~ dnorm(mu, tau_between)
        for (j in 1:dim.y[2]) {{ y[i, j] ~ dnorm(batch[i], tau_within) }}
    }}""",
    starts=lambda d: {"mu": d["y"].mean()},
)

epil = _program(
    f"""
    for (k in 1:6) {{ b[k] ~ dnorm(0, 1e-4) }}
    {_sd("sigma")}
    for (i in 1:dim.y[1]) {{
        frailty[i] ~ dnorm(0, tau_sigma)
        level[i] <- log(Base[i] / 4)
        patient[i] <- b[1] + b[2] * level[i] + b[3] * Trt[i] + b[4] * Trt[i] * level[i] + b[5] * log(Age[i])
        for (j in 1:dim.V4) {{ y[i, j] ~ dpois(exp(patient[i] + frailty[i] + b[6] * V4[j])) }}
    }}""",
    "glm",
)

eyes = _program(
    f"""
    p ~ ddirch(rep(1, 2)); low ~ dnorm(0, 1e-6); gap ~ dnorm(0, 1e-6) T(0,); {_sd("sigma", 0.01)}
    both_in_use ~ dbern(sum(high) > 0 && sum(high) < dim.y)
    for (i in 1:dim.y) {{
        high[i] ~ dbern(p[2])
        y[i] ~ dnorm(low + gap * high[i], tau_sigma)
    }}""",
    recoded=lambda d: {"both_in_use": 1},
    starts=lambda d: {"high": d["y"] > d["y"].mean(), "low": d["y"].min(), "gap": d["y"].std()},
)

hearts = _program(
    """
    alpha ~ dnorm(0, 1e-4); delta ~ dnorm(0, 1e-4)
    for (i in 1:dim.y) {
        cured[i] ~ dbern(ilogit(delta))
        y[i] ~ dbin((1 - cured[i]) * ilogit(alpha), t[i])
    }""",
    starts=lambda d: {"cured": 0 * d["y"]},
)

ice = _program(
    """
    sigma ~ dunif(0, 1)
    by_age[1] <- 0
    for (j in 2:(max(age) + 1)) { by_age[j] ~ dnorm(0, 1e-6) }
    for (k in 1:2) { cohort[k] ~ dnorm(0, 1e-6 / sigma^2) }
    for (k in 3:(max(year) + 1)) { cohort[k] ~ dnorm(2 * cohort[k - 1] - cohort[k - 2], 1 / sigma^2) }
    log_risk <- cohort - cohort[5]
    for (i in 1:dim.cases) { cases[i] ~ dpois(exp(log(pyr[i]) + by_age[age[i] + 1] + cohort[year[i] + 1])) }""",
    "glm",
    starts=lambda d: {"cohort": np.full(d["year"].max() + 1, np.log(d["cases"].sum() / d["pyr"].sum()))},
)

inhaler = _program(
    f"""
    for (k in 1:3) {{ b[k] ~ dnorm(0, 1e-6); unsorted[k] ~ dnorm(0, 1e-6) }}
    cuts <- sort(unsorted); {_sd("sigma")}
    arm <- b[1] * treat / 2 + b[2] * period / 2 + b[3] * carry
    for (i in 1:dim.group) {{
        patient[i] ~ dnorm(0, tau_sigma)
        for (t in 1:2) {{
            for (k in 1:3) {{ upto[i, t, k] <- ilogit(cuts[k] + arm[group[i] + 1, t] + patient[i]) }}
            response[i, t] ~ dcat(c(upto[i, t, ], 1) - c(0, upto[i, t, ]))
        }}
    }}""",
    recoded=lambda d: {"response": d["response"] + 1},
    starts=lambda d: {"unsorted": [1, 3, 5]},
)

leuk = _program(
    """
    b ~ dnorm(0, 1e-6)
    for (j in 1:(dim.t - 1)) {
        hazard[j] ~ dgamma(1e-4 * (t[j + 1] - t[j]), 1e-3)
        for (i in 1:dim.Z) { events[i, j] ~ dpois((obs_t[i] >= t[j]) * exp(b * Z[i]) * hazard[j]) }
    }""",
    recoded=lambda d: {"events": d["fail"][:, None] * np.diff(d["obs_t"][:, None] < d["t"])},
)

line = _program(f"""
    a ~ dnorm(0, 1e-4); b ~ dnorm(0, 1e-4); {_sd("sigma")}
    for (i in 1:dim.Y) {{ Y[i] ~ dnorm(a + b * (x[i] - mean(x)), tau_sigma) }}""")

litters = _program("""
    for (i in 1:dim.r[1]) {
        mu[i] ~ dunif(0, 1); theta[i] ~ dunif(0, 1)
        weight[i] <- mean(n[i, ])^2 * theta[i] / (1 - theta[i])
        for (j in 1:dim.r[2]) {
            p[i, j] ~ dbeta(weight[i] * mu[i], weight[i] * (1 - mu[i])) T(, 0.9999)
            r[i, j] ~ dbin(p[i, j], n[i, j])
        }
    }""")

lsat = _program(
    """
    b ~ dnorm(0, 1e-4) T(0,)
    for (k in 1:dim.r[2]) { difficulty[k] ~ dnorm(0, 1e-4) }
    for (i in 1:dim.r[1]) {
        ability[i] ~ dnorm(0, 1)
        for (k in 1:dim.r[2]) { r[i, k] ~ dbern(ilogit(b * ability[i] - difficulty[k])) }
    }""",
    "glm",
    starts=lambda d: {"b": 1},
)

mice = _program(
    """
    shape ~ dgamma(1, 1e-4)
    for (k in 1:(max(group) + 1)) { b[k] ~ dnorm(0, 1e-4) }
    for (i in 1:dim.t) {
        t[i] ~ dweib(shape, exp(b[group[i] + 1]))
        censored[i] ~ dinterval(t[i], last_t[i])
    }""",
    recoded=lambda d: {"censored": np.isnan(d["t"])},
    starts=lambda d: {"shape": 1, "t": np.where(np.isnan(d["t"]), d["last_t"] + 1, np.nan)},
)

orange = _program(
    f"""
    {_sd("sigma")}
    for (k in 1:3) {{
        mu[k] ~ dnorm(0, 1e-4); {_sd("spread[k]")}
        for (i in 1:dim.Y[1]) {{ tree[i, k] ~ dnorm(mu[k], tau_spread[k]) }}
    }}
    for (i in 1:dim.Y[1]) {{ for (j in 1:dim.x) {{
        Y[i, j] ~ dnorm(exp(tree[i, 1]) / (1 + (exp(tree[i, 2]) - 1) * exp(-exp(tree[i, 3]) * x[j])), tau_sigma)
    }} }}""",
    starts=lambda d: {"mu": [5, 2, -6], "tau_spread": [20, 20, 20]},
)

pigs = _program(
    """
    q ~ dunif(0, 1)
    for (i in 1:4) { gene[i] ~ dcat(c((1 - q)^2, 2 * q * (1 - q), q^2)) }
    for (i in 5:10) { gene[i] ~ dcat(p_mendelian[gene[parents[i - 4, 1]], gene[parents[i - 4, 2]], ]) }
    for (i in 1:10) { affected[i] ~ dbern(p_recessive[gene[i], 2]) }
    Ian <- gene[9] - 1""",
    recoded=lambda d: {"parents": [[1, 2], [1, 2], [6, 3], [6, 3], [5, 7], [8, 4]], "affected": [0] * 8 + [np.nan, 1]},
    starts=lambda d: {"gene": [2] * 9 + [3]},
)

pump = _program("""
    alpha ~ dexp(1); beta ~ dgamma(0.1, 1)
    for (i in 1:dim.x) { rate[i] ~ dgamma(alpha, beta); x[i] ~ dpois(t[i] * rate[i]) }""")

rats = _program(f"""
    a_mean ~ dnorm(0, 1e-4); b_mean ~ dnorm(0, 1e-4); {_sd("a_sd")}; {_sd("b_sd")}; {_sd("sigma")}
    for (i in 1:dim.Y[1]) {{
        a[i] ~ dnorm(a_mean, tau_a_sd); b[i] ~ dnorm(b_mean, tau_b_sd)
        for (j in 1:dim.x) {{ Y[i, j] ~ dnorm(a[i] + b[i] * (x[j] - mean(x)), tau_sigma) }}
    }}""")

seeds = _program(
    f"""
    for (k in 1:4) {{ b[k] ~ dnorm(0, 1e-6) }}
    {_sd("sigma")}
    for (i in 1:dim.r) {{
        plate[i] ~ dnorm(0, tau_sigma)
        r[i] ~ dbin(ilogit(b[1] + b[2] * x1[i] + b[3] * x2[i] + b[4] * x1[i] * x2[i] + plate[i]), n[i])
    }}""",
    "glm",
)

n_mixture = _program(
    """
    abundance ~ dgamma(1, 0.1); p ~ dbeta(1, 1)
    for (i in 1:dim.y[1]) {
        N[i] ~ dpois(abundance)
        for (j in 1:dim.y[2]) { y[i, j] ~ dbin(p, N[i]) }
    }
    total <- sum(N)""",
    starts=lambda d: {"N": d["y"].max(1) + 1},
)

occupancy = _program(
    """
    for (k in 1:dim.habitat[2]) { b[k] ~ dnorm(0, 1 / 2.5^2) }
    for (k in 1:2) { a[k] ~ dnorm(0, 1 / 2.5^2) }
    for (i in 1:dim.y[1]) {
        z[i] ~ dbern(ilogit(inprod(habitat[i, ], b)))
        for (j in 1:dim.y[2]) { y[i, j] ~ dbern(z[i] * ilogit(a[1] + a[2] * wind[i, j])) }
    }
    occupied <- sum(z)""",
    starts=lambda d: {"z": d["y"].max(1)},
)


def _alive_between_captures(d):
    entered, seen_later = d["y"].cumsum(1) > 0, d["y"][:, ::-1].cumsum(1)[:, ::-1] > 0
    return {"z": 1 + entered * (2 - seen_later)}


jolly_seber = _program(
    """
    phi ~ dbeta(1, 1); p ~ dbeta(1, 1)
    for (t in 1:dim.y[2]) {
        entry[t] ~ dbeta(1, 1)
        moves[1, t, 1:3] <- c(1 - entry[t], entry[t], 0)
        moves[2, t, 1:3] <- c(0, phi, 1 - phi)
        moves[3, t, 1:3] <- c(0, 0, 1)
    }
    for (i in 1:dim.y[1]) {
        z[i, 1] ~ dcat(moves[1, 1, ])
        for (t in 2:dim.y[2]) { z[i, t] ~ dcat(moves[z[i, t - 1], t, ]) }
        for (t in 1:dim.y[2]) { y[i, t] ~ dbern(p * (z[i, t] == 2)) }
    }
    total <- sum(z[, dim.y[2]] > 1)""",
    starts=_alive_between_captures,
)

spatial_capture = _program(
    """
    psi ~ dbeta(1, 1); p0 ~ dbeta(1, 1); sigma ~ dunif(0, 5)
    for (i in 1:dim.y[1]) {
        z[i] ~ dbern(psi)
        for (k in 1:2) { home[i, k] ~ dunif(0, side) }
        for (j in 1:dim.y[2]) {
            squared[i, j] <- (home[i, 1] - traps[j, 1])^2 + (home[i, 2] - traps[j, 2])^2
            y[i, j] ~ dbin(z[i] * p0 * exp(-squared[i, j] / (2 * sigma^2)), nights)
        }
    }
    total <- sum(z)""",
    starts=lambda d: {"z": np.ones(len(d["y"]))},
)

dynamic_occupancy = _program(
    """
    psi ~ dunif(0, 1); stay ~ dunif(0, 1); settle ~ dunif(0, 1); p ~ dunif(0, 1)
    for (i in 1:dim.y[1]) {
        z[i, 1] ~ dbern(psi)
        for (t in 2:dim.y[2]) { z[i, t] ~ dbern(z[i, t - 1] * stay + (1 - z[i, t - 1]) * settle) }
        for (t in 1:dim.y[2]) { for (j in 1:dim.y[3]) { y[i, t, j] ~ dbern(p * z[i, t]) } }
    }
    for (t in 1:dim.y[2]) { occupied[t] <- sum(z[, t]) }""",
    starts=lambda d: {"z": np.ones(d["y"].shape[:2])},
)

gompertz = _program(
    """
    growth ~ dnorm(0, 0.01); memory ~ dunif(-1, 1); sigma ~ dunif(0, 2)
    log_size[1] ~ dnorm(3, 1 / 4)
    for (t in 2:dim.counts) { log_size[t] ~ dnorm(growth + memory * log_size[t - 1], 1 / sigma^2) }
    for (t in 1:dim.counts) { counts[t] ~ dpois(exp(log_size[t])) }""",
    "glm",
    starts=lambda d: {"log_size": np.log(d["counts"] + 1)},
)

network = _program(
    """
    for (k in 1:max(treatment)) { d[k] ~ dnorm(0, 1e-4); effect[k + 1] <- d[k] }
    effect[1] <- 0; tau ~ dunif(0, 5)
    for (i in 1:dim.r[1]) {
        baseline[i] ~ dnorm(0, 1e-4)
        delta[i] ~ dnorm(effect[treatment[i, 2] + 1] - effect[treatment[i, 1] + 1], 1 / tau^2)
        r[i, 1] ~ dbin(ilogit(baseline[i]), n[i, 1])
        r[i, 2] ~ dbin(ilogit(baseline[i] + delta[i]), n[i, 2])
    }""",
    "glm",
)

diagnostic = _program(
    """
    for (k in 1:2) { mu[k] ~ dnorm(0, 0.01) }
    precision ~ dwish(identity, 3)
    covariance <- inverse(precision)
    for (i in 1:dim.r[1]) {
        accuracy[i, 1:2] ~ dmnorm(mu, precision)
        for (k in 1:2) { r[i, k] ~ dbin(ilogit(accuracy[i, k]), n[i, k]) }
    }""",
    "glm",
    recoded=lambda d: {"identity": np.eye(2)},
)
