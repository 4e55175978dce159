# Writes clinics.csv, which is simulated, and expected.txt, which has R's reference values.
# Usage, from the repository's root: Rscript tests/r/expected.R. It needs MASS and sandwich.
library(MASS)
library(sandwich)

set.seed(20270105)
n <- 150
d <- data.frame(
  clinic = sample(14, n, TRUE), age = round(runif(n, 20, 70)),
  arm = sample(c("drug", "placebo", "usual"), n, TRUE),
  years = round(runif(n, 0.5, 3), 2), w = sample(3, n, TRUE)
)
z <- (d$age - 45) / 25 - 0.6 * (d$arm == "drug") + rnorm(14, sd = 0.3)[d$clinic]
d$cured <- rbinom(n, 1, plogis(z))
d$visits <- rnegbin(n, d$years * exp(1 + z / 2), 2.5)
d$cost <- round(rgamma(n, 4, 4 / exp(2 + z / 2)), 2)
d$grade <- findInterval(z + rlogis(n), c(-1.2, 0, 1))
write.csv(d, "tests/r/clinics.csv", row.names = FALSE, quote = FALSE)

out <- file("tests/r/expected.txt", "w")
write_values <- function(case, statistic, x) cat(case, statistic, sprintf("%.10g", x), "\n", file = out)
tight_control <- glm.control(1e-14, 200)
get_errors <- function(covariance) sqrt(diag(covariance))
read_reference <- function(name) read.csv(paste0("../shared/data/glm/", name, ".csv"))

# R's confint interpolates its profiles, so each limit is computed here with uniroot.
compute_profile_limits <- function(estimates, scale, compute_increase) {
  find_limit <- function(j, side) {
    compute_excess <- function(t) compute_increase(j, estimates[j] + side * t * scale[j]) - qchisq(0.95, 1)
    estimates[j] + side * scale[j] * uniroot(compute_excess, c(0.5, 4), extendInt = "upX", tol = 1e-12)$root
  }
  c(sapply(seq_along(estimates), function(j) c(find_limit(j, -1), find_limit(j, 1))))
}

write_fit <- function(case, fit, reduced, cluster) {
  X <- model.matrix(fit)
  offset <- if (is.null(fit$offset)) 0 else fit$offset
  compute_increase <- function(j, b) {
    constrained <- glm.fit(
      X[, -j], fit$y, fit$prior.weights, etastart = fit$linear.predictors,
      offset = offset + b * X[, j], family = family(fit), control = tight_control
    )
    (constrained$deviance - fit$deviance) / summary(fit)$dispersion
  }
  write_values(case, "coef", coef(fit))
  write_values(case, "model", get_errors(vcov(fit)))
  write_values(case, "deviances", c(fit$deviance, fit$null.deviance, fit$df.residual))
  for (kind in c("response", "pearson", "deviance")) write_values(case, kind, head(residuals(fit, kind)))
  write_values(case, "hc1", get_errors(vcovHC(fit, "HC1")))
  write_values(case, "hc3", get_errors(vcovHC(fit, "HC3")))
  write_values(case, "cluster", get_errors(vcovCL(fit, cluster)))
  write_values(case, "cluster_hc1", get_errors(vcovCL(fit, cluster, type = "HC1")))
  write_values(case, "profile", compute_profile_limits(coef(fit), get_errors(vcov(fit)), compute_increase))
  if (inherits(fit, "negbin")) {
    theta <- theta.ml(fit$y, fitted(fit), weights = weights(fit), limit = 50, eps = 1e-11)
    write_values(case, "ancillary", c(theta, attr(theta, "SE")))
    write_values(case, "aic", AIC(fit))
    write_values(case, "lr", unlist(anova(reduced, fit)[2, c("LR stat.", "   df", "Pr(Chi)")]))
  } else {
    test <- anova(reduced, fit, test = "LRT")[2, ]
    write_values(case, "lr", c(test$Deviance / summary(fit)$dispersion, test$Df, test$`Pr(>Chi)`))
  }
}

# Refit from the estimate, since R computes standard errors from its second-to-last iterate.
refit_and_write <- function(case, fit, cluster, reduced_formula) {
  fit <- update(fit, start = coef(fit))
  write_fit(case, fit, update(fit, reduced_formula, start = NULL), cluster)
}
refit_and_write("logistic", glm(cured ~ arm + age, binomial, d, control = tight_control), d$clinic, ~ . - arm)
refit_and_write("probit", glm(cured ~ arm + age, binomial("probit"), d, w, control = tight_control), d$clinic, ~ . - arm)
refit_and_write("gamma", glm(cost ~ arm + age, Gamma("log"), d, w, control = tight_control), d$clinic, ~ . - arm)
counts <- visits ~ arm + age + offset(log(years))
refit_and_write("quasipoisson", glm(counts, quasipoisson, d, control = tight_control), d$clinic, ~ . - arm)
refit_and_write("negative_binomial", glm.nb(counts, d, w, control = glm.control(1e-12, 200)), d$clinic, ~ . - arm)
mroz <- read_reference("mroz")
refit_and_write("mroz", glm(factor(lfp) ~ wc + k5 + inc, binomial, mroz, control = tight_control), mroz$age, ~ . - wc)
ships <- read_reference("ships_poisson")
accidents <- incidents ~ type + year + offset(log_service)
refit_and_write("ships", glm(accidents, poisson, ships, control = tight_control), ships$year, ~ . - type)

# polr's optimizer and finite-difference Hessian give about four digits, so its estimate is refined
# by Newton steps on the scores of its likelihood.
d$level <- factor(d$grade)
fit <- polr(level ~ arm + age, d, Hess = TRUE, control = list(reltol = 1e-15))
X <- model.matrix(fit)[, -1]
compute_bounds <- function(p) sapply(1:2, function(k) c(-Inf, p[4:6], Inf)[d$grade + k] - X %*% p[1:3])
compute_probabilities <- function(p) drop(plogis(compute_bounds(p)) %*% c(-1, 1))
compute_scores <- function(p) {
  f <- dlogis(compute_bounds(p))
  cuts <- outer(d$grade, 0:2, "==") * f[, 2] - outer(d$grade, 1:3, "==") * f[, 1]
  cbind(X * (f[, 1] - f[, 2]), cuts) / compute_probabilities(p)
}
compute_information <- function(p) sapply(1:6, function(j) {
  colSums(compute_scores(p - 1e-6 * (1:6 == j)) - compute_scores(p + 1e-6 * (1:6 == j))) / 2e-6
})
refine_estimate <- function(p, free) {
  for (step in 1:40) {
    newton_step <- solve(compute_information(p)[free, free], colSums(compute_scores(p))[free])
    p[free] <- p[free] + newton_step / max(1, abs(newton_step))
  }
  p
}
best <- refine_estimate(c(coef(fit), fit$zeta), 1:6)
covariance <- solve(compute_information(best))
stopifnot(all.equal(best, c(coef(fit), fit$zeta), tolerance = 1e-5))
stopifnot(all.equal(get_errors(covariance), unname(get_errors(vcov(fit))), tolerance = 1e-3))
fit[c("coefficients", "zeta")] <- list(best[1:3], best[4:6])
write_values("ordinal", "coef", coef(fit))
write_values("ordinal", "cutpoints", fit$zeta)
write_values("ordinal", "model", get_errors(covariance))
write_values("ordinal", "aic", AIC(fit))
write_values("ordinal", "deviances", c(deviance(fit), deviance(update(fit, ~ . - arm)), fit$df.residual))
write_values("ordinal", "probabilities", t(predict(fit, d[1:2, ], "probs")))
write_values("ordinal", "cluster", get_errors(crossprod(rowsum(compute_scores(best), d$clinic) %*% covariance) * 14 / 13))
compute_increase <- function(j, b) -2 * sum(log(compute_probabilities(refine_estimate(replace(best, j, b), -j)))) - deviance(fit)
write_values("ordinal", "profile", compute_profile_limits(coef(fit), get_errors(covariance), compute_increase))

# Maximize Firth's penalized likelihood by scoring with the adjusted score function.
e <- read_reference("endometrial")
X <- model.matrix(~ NV + PI + EH, e)
fit_firth <- function(b, free) {
  for (step in 1:5000) {
    p <- plogis(drop(X %*% b))
    information <- crossprod(X, p * (1 - p) * X)
    hat <- p * (1 - p) * rowSums(X %*% solve(information) * X)
    scores <- crossprod(X, e$HG - p + hat * (0.5 - p))
    newton_step <- solve(information[free, free], scores[free])
    b[free] <- b[free] + newton_step / max(2, abs(newton_step))
    if (max(abs(newton_step)) < 1e-11) break
  }
  list(b = b, value = -2 * sum(dbinom(e$HG, 1, p, log = TRUE)) - log(det(information)))
}
best <- fit_firth(numeric(4), 1:4)
compute_increase <- function(j, b) fit_firth(replace(best$b, j, b), -j)$value - best$value
write_values("endometrial", "profile", compute_profile_limits(best$b, c(1.5, 1.5, 0.04, 0.8), compute_increase))
close(out)
