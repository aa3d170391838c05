"""`ds.decode_images` and `ds.decode_audio`: a bytes field of files, decoded as it is read.

Beside a field `image` lie its size fields, such as `image.height`. They make the decoded lengths
known beforehand. In the result they describe the decoded values.
"""
