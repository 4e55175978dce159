"""`glm.scan` against PLINK 2, which must be on PATH as `plink2`."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import newtonjax as nj
from benchmarks.timing import measure_min_time, time_call
from newtonjax.runtime.host import count_usable_cores


def simulate_association_study(row_count, covariate_count, variant_count, separated_fraction):
    """Return simulated genotypes, outcomes and covariates.

    A fraction `separated_fraction` of the variants occur in only 5 controls each, which separates
    the outcomes.
    """
    rng = np.random.default_rng(0)
    C = rng.standard_normal((row_count, covariate_count)).round(4)
    frequencies = rng.uniform(0.05, 0.45, variant_count)
    G = rng.binomial(2, frequencies, (row_count, variant_count)).astype(np.int8)
    y = C.sum(axis=1) / 4 + G[:, -1] / 2 - 1.5 + rng.logistic(size=row_count) > 0
    separated_count = int(separated_fraction * variant_count)
    G[:, :separated_count] = 0
    G[rng.choice(np.flatnonzero(~y), (5, separated_count)), np.arange(separated_count)] = 1
    G[rng.random(G.shape, np.float32) < 0.01] = -9
    return G, y, C


def write_plink_files(stem, G, y, C):
    """Write genotypes `G`, outcomes `y` and covariates `C` as PLINK files with the prefix `stem`.

    The .bed file has two bits per genotype, which encode the count of the first .bim allele.
    """
    codes = np.select([G.T == 2, G.T == 1, G.T == 0], np.uint8([0, 2, 3]), np.uint8(1))
    codes = np.pad(codes, ((0, 0), (0, -len(G) % 4))).reshape(G.shape[1], -1, 4)
    Path(f"{stem}.bed").write_bytes(b"\x6c\x1b\x01" + (codes @ np.uint8([1, 4, 16, 64])).tobytes())
    Path(f"{stem}.bim").write_text("".join(f"1 v{j} 0 {j + 1} A C\n" for j in range(G.shape[1])))
    Path(f"{stem}.fam").write_text("".join(f"s{i} s{i} 0 0 0 {1 + x}\n" for i, x in enumerate(y)))
    ids = [f"s{i}" for i in range(len(y))]
    table = pd.DataFrame(C, pd.MultiIndex.from_arrays([ids, ids], names=["#FID", "IID"]))
    table.add_prefix("c").to_csv(f"{stem}.cov", sep="\t")


def time_scan(row_count, covariate_count, variant_count, separated_fraction):
    G, y, C = simulate_association_study(
        row_count, covariate_count, variant_count, separated_fraction
    )
    with tempfile.TemporaryDirectory() as directory:
        write_plink_files(stem := f"{directory}/study", G, y, C)
        threads = count_usable_cores()
        command = f"plink2 --bfile {stem} --covar {stem}.cov --out {stem} --threads {threads}"
        command += " --glm hide-covar omit-ref firth-fallback --silent"
        baseline_seconds = measure_min_time(lambda: subprocess.check_call(command.split()), 2)
        table = pd.read_csv(f"{stem}.PHENO1.glm.logistic.hybrid", sep="\t")
    run_scan = partial(nj.glm.scan, G, y, C, missing=-9, progress=False)
    first_call_seconds, scan = time_call(run_scan)
    seconds = measure_min_time(run_scan, 2)

    firth = (table["FIRTH?"] == "Y").to_numpy()
    print(f"\nscan of {row_count:,} x {variant_count:,} with {covariate_count} covariates: {scan}")
    for title, mask in ("plain", ~firth & ~scan.firth), ("Firth", firth & scan.firth):
        errors = scan.std_errors[mask]
        differences = np.log(table.OR[mask]) - scan.coef[mask], table["LOG(OR)_SE"][mask] - errors
        coef_difference, error_difference = (
            np.max(abs(np.array(difference) / errors), initial=0) for difference in differences
        )
        print(f"  {mask.sum()} {title} in both. Maximum difference, in standard errors:", end="")
        print(f" estimates {coef_difference:.0e}, standard errors {error_difference:.0e}")
    print(f"  {seconds:.2f} s, first {first_call_seconds:.1f} s", end="")
    print(f", PLINK {baseline_seconds:.2f} s => {baseline_seconds / seconds:.2f}x", flush=True)
