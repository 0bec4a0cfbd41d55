"""The usual ways to write a dict whose keys are attributes."""


class Raising(dict):
    __getattr__ = dict.__getitem__


class GivingNone(dict):
    __getattr__ = dict.get


class Growing(dict):
    def __getattr__(self, name):
        return self.setdefault(name, Growing())


class ItsOwnAttributes(dict):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.__dict__ = self


KINDS = [Raising, GivingNone, Growing, ItsOwnAttributes]
