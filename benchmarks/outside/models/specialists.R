# The packages' side of specialists.py. Each function gives a matrix of draws for each site that is compared, and
# leaves the CPU time of the package's own call in `seconds`.

timed <- function(package, call) {
  loadNamespace(package)
  seconds <<- sum(system.time(result <- call)[c("user.self", "sys.self")])
  result
}

# bayesm keeps its warm-up among the draws.
sweeps <- function(warmup, draws) list(R = warmup + draws, nprint = 0)
by_draw <- function(fit, draws, read) t(sapply(tail(fit$nmix$compdraw, draws), read))

clusters <- function(y, warmup, draws) {
  prior <- list(ncomp = 3, a = rep(5, 3), nu = 7, V = diag(7, ncol(y)), A = matrix(0.01))
  fit <- timed("bayesm", bayesm::rnmixGibbs(list(y = y), prior, sweeps(warmup, draws)))
  list(centres = by_draw(fit, draws, function(parts) sort(sapply(parts, function(part) part$mu[1]))))
}

slopes <- function(X, y, warmup, draws) {
  size <- dim(X)[3]
  groups <- lapply(1:nrow(y), function(i) list(X = X[i, , ], y = y[i, ]))
  prior <- list(nu = 8, V = diag(8, size), A = matrix(0.01), nu.e = 3, ssq = rep(1, nrow(y)))
  fit <- timed("bayesm", bayesm::rhierLinearModel(list(regdata = groups), prior, sweeps(warmup, draws)))
  list(mu = fit$Deltadraw[-(1:warmup), ], variances = fit$Vbetadraw[-(1:warmup), which(diag(size) == 1)])
}

volatility <- function(y, warmup, draws) {
  fit <- timed("stochvol", stochvol::svsample(
    y, draws = draws, burnin = warmup, priormu = c(0, 100), priorphi = c(5, 1.5), priorsigma = 1, keeptime = "last",
    quiet = TRUE
  ))
  as.list(as.data.frame(as.matrix(fit$para[[1]])))
}

items <- function(y, warmup, draws) {
  fit <- timed("MCMCpack", MCMCpack::MCMCirt1d(
    y, burnin = warmup, mcmc = draws, AB0 = 1 / 4, alpha.start = 0, beta.start = 1, store.item = TRUE,
    store.ability = FALSE
  ))
  b <- fit[, startsWith(colnames(fit), "beta")]
  list(difficulty = fit[, startsWith(colnames(fit), "alpha")], slope = sign(rowSums(b)) * b)
}

factors <- function(y, warmup, draws) {
  fit <- timed("MCMCpack", MCMCpack::MCMCfactanal(
    y, factors = 2, burnin = warmup, mcmc = draws, L0 = 1, a0 = 2, b0 = 2, std.var = FALSE
  ))
  squares <- fit[, startsWith(colnames(fit), "Lambda")]^2
  list(unique = fit[, startsWith(colnames(fit), "Psi")], common = squares[, c(TRUE, FALSE)] + squares[, c(FALSE, TRUE)])
}

conjoint <- function(X, y, warmup, draws) {
  size <- dim(X)[4]
  people <- lapply(1:nrow(y), function(i) list(X = matrix(aperm(X[i, , , ], c(2, 1, 3)), ncol = size), y = y[i, ] + 1))
  prior <- list(ncomp = 1, nu = 8, V = diag(8, size), Amu = matrix(0.01))
  given <- list(lgtdata = people, p = dim(X)[3])
  fit <- timed("bayesm", bayesm::rhierMnlRwMixture(given, prior, sweeps(warmup, draws)))
  list(
    mu = by_draw(fit, draws, function(parts) parts[[1]]$mu),
    variances = by_draw(fit, draws, function(parts) colSums(solve(parts[[1]]$rooti)^2))
  )
}
