"""The build step that puts syncprof.pth into site-packages, beside the package.

setuptools has no setting for that.
"""

from setuptools.command.build_py import build_py


class BuildWithPthFile(build_py):
    def run(self) -> None:
        super().run()
        directory = self.build_lib
        if self.editable_mode:  # which throws the build directory away
            directory = self.get_finalized_command("install").install_lib
        self.mkpath(directory)
        self.copy_file("syncprof/multiprocess/hook/syncprof.pth", directory)
