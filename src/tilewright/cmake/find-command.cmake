# Sets TILEWRIGHT_COMMAND, unless the user has. The program that was installed with this folder comes before the PATH's.
if(NOT TILEWRIGHT_COMMAND)
  # This folder is share/cmake/tilewright in a Python environment, or tilewright/cmake in its site-packages.
  find_program(TILEWRIGHT_EXECUTABLE tilewright NO_CMAKE_FIND_ROOT_PATH DOC "The tilewright program." HINTS
    "${CMAKE_CURRENT_LIST_DIR}/../../../bin" "${CMAKE_CURRENT_LIST_DIR}/../../../Scripts"
    "${CMAKE_CURRENT_LIST_DIR}/../../../../../bin" "${CMAKE_CURRENT_LIST_DIR}/../../../../Scripts")
  if(TILEWRIGHT_EXECUTABLE)
    set(TILEWRIGHT_COMMAND "${TILEWRIGHT_EXECUTABLE}" CACHE STRING "The command that runs Tilewright, as a list." FORCE)
  endif()
endif()
