"""A program that decodes JPEG frames with GDCM until its input ends. `jpeg_plugin` starts it."""

import os
import struct
import sys

REQUEST = struct.Struct("<6IQ32s")
"""Columns, rows, samples, bits allocated, bits stored, signed, length of the frame, syntax UID."""
REPLY = struct.Struct("<Q")
"""The length of the pixels that follow; 0 if the frame could not be decoded."""


def decode(frame: bytes, syntax: str, layout: list[int]) -> bytes:
    import gdcm

    columns, rows, samples, allocated, stored, signed = layout
    piece = gdcm.Fragment()
    piece.SetByteStringValue(frame)
    pieces = gdcm.SequenceOfFragments.New()
    pieces.AddFragment(piece)
    pixel_data = gdcm.DataElement(gdcm.Tag(0x7FE0, 0x0010))
    pixel_data.SetValue(pieces.__ref__())

    # RGB here asks for the samples as stored: colour is converted later, and once.
    colour = gdcm.PhotometricInterpretation
    image = gdcm.Image()
    image.SetNumberOfDimensions(2)
    image.SetDimensions((columns, rows, 1))
    image.SetPixelFormat(gdcm.PixelFormat(samples, allocated, stored, stored - 1, signed))
    image.SetPhotometricInterpretation(colour(colour.RGB if samples == 3 else colour.MONOCHROME2))
    image.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(syntax)))
    image.SetDataElement(pixel_data)
    # The binding hands bytes over as text.
    pixels: str = image.GetBuffer() or ""
    return pixels.encode("utf-8", "surrogateescape")


def serve() -> None:
    # Whatever GDCM prints must stay out of the replies.
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)
        while request := sys.stdin.buffer.read(REQUEST.size):
            *layout, length, syntax = REQUEST.unpack(request)
            pixels = decode(sys.stdin.buffer.read(length), syntax.rstrip(b"\0").decode(), layout)
            replies.write(REPLY.pack(len(pixels)) + pixels)
            replies.flush()


if __name__ == "__main__":
    serve()
