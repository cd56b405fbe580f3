"""The same sum, with its operands broadcast in each of the ways that an epilogue can declare."""

from cubinet.epilogue import Column, DeviceScalar, Full, Row, Scalar, epilogue


@epilogue(C=Full("float16"), x=Full("float16"), y=Full("float32"))
def add_matrices(accum, C, x, y):
    return accum + C + x + y


@epilogue(C=Full("float16"), x=Row("float16"), y=Row("float32"))
def add_rows(accum, C, x, y):
    return accum + C + x + y


@epilogue(C=Full("float16"), x=Column("float16"), y=Column("float32"))
def add_columns(accum, C, x, y):
    return accum + C + x + y


@epilogue(C=Full("float16"), x=Scalar(), y=DeviceScalar("float32"))
def add_scalars(accum, C, x, y):
    return accum + C + x + y
