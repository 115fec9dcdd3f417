# Any version from the one asked for on will do.
include("${CMAKE_CURRENT_LIST_DIR}/find-command.cmake")
if(TILEWRIGHT_COMMAND)
  execute_process(COMMAND ${TILEWRIGHT_COMMAND} --version OUTPUT_VARIABLE said)
  string(REGEX MATCH "[0-9]+(\\.[0-9]+)+" PACKAGE_VERSION "${said}")
endif()
# Without a version, the package itself says that the program is missing.
if(NOT PACKAGE_VERSION OR NOT PACKAGE_VERSION VERSION_LESS "${PACKAGE_FIND_VERSION}")
  set(PACKAGE_VERSION_COMPATIBLE TRUE)
endif()
if(PACKAGE_VERSION VERSION_EQUAL "${PACKAGE_FIND_VERSION}")
  set(PACKAGE_VERSION_EXACT TRUE)
endif()
