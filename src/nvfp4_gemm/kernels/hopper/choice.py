from nvfp4_gemm.kernels.hopper.narrow.plan import is_faster


def fastest_build(problem, possible, facts):
    return "narrow" if "narrow" in possible and is_faster(problem, facts) else "wide"
