"""An epilogue with a tensor, a scalar and a reduction. The release's builder traces it."""

from cubinet.epilogue import Column, Full, Max, Row, Scalar, epilogue, relu


@epilogue(C=Full("float16"), bias=Row("float32"), alpha=Scalar(), peak=Max(Column("float32")))
def scaled_relu(accum, C, bias, alpha):
    value = relu(alpha * accum + C + bias)
    return value, {"peak": value}
