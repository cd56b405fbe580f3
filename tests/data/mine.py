from cubinet.epilogue import Full, Row, Scalar, epilogue, relu


@epilogue(C=Full("float16"), bias=Row("float32"), alpha=Scalar())
def scaled_relu(accum, C, bias, alpha):
    return relu(alpha * accum + C + bias)
